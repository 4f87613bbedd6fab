"""What the format cannot say about how a graph is used. An exported file has it in its metadata."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, Json

from spikeproof.graph import layers
from spikeproof.records.input import InputSpec
from spikeproof.records.settings import Settings

METADATA_KEY = "spikeproof"
READOUTS = {"mean": layers.Total, "sum": layers.Total, "last": layers.LastStep, "max": layers.Peak}
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class Usage(Settings):
    reading: str | None = None
    dt: Positive | None = None
    steps: int | None = Field(None, ge=1, le=4096)  # for which an image is shown
    frames: int | None = Field(None, ge=1)  # of each sample that the network was trained on
    # The input is multiplied by it, or each entry by its own, and rounded to whole numbers.
    input_scale: Annotated[Positive | list[Positive] | None, BeforeValidator(_listed)] = None
    reduce: str = "mean"
    output_scale: Positive = 1.0
    bits: int | None = None
    gains: dict[str, Positive] = Field(default_factory=dict)  # that make the numbers of these neurons whole
    inputs: Json[InputSpec] | None = None
    classes: Json[list[str]] | None = None
