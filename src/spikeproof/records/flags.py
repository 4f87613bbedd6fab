"""The flags: what a user can say about how their model is built and driven, and about its input.

They have one meaning in every command and function. `Flags` types them as keywords, `cli/own_model.py` offers them on
the command line, and `Driving` is what is left of them once they are checked and the input's own are taken out.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BeforeValidator, Field, model_validator

from spikeproof.errors import InputError
from spikeproof.records.settings import Number, Settings

Loop = Literal["model", "audit"]
Layout = Literal["TN", "NT", "T*N", "N*T"]
Reduction = Literal["mean", "sum", "last", "max", "first"]
Encoder = Literal["poisson", "latency"]
# The flags that describe the data. Each is also a key of a recipe's [dataset] table.
ABOUT_THE_DATA = ("range", "axes", "classes")


class Flags(TypedDict, total=False):
    """For `**flags: Unpack[Flags]`. None stands for the default. See docs/guides/audit-your-own-model.md."""

    range: Sequence[float] | Sequence[Sequence[float]] | str | None
    axes: str | None
    classes: int | Sequence[str] | str | None
    loop: Loop | None
    layout: Layout | None
    steps: int | None
    encoder: Encoder | None
    input_shape: Sequence[int] | int | str | None
    output: int | str | None
    reduce: Reduction | None
    population: bool | None
    mean: Any  # A number, or one for each channel in a sequence or an array.
    std: Any
    spike: Sequence[str] | str | None


def _listed(value: Any) -> Any:
    """Read "a,b,c", an array or a lone value as a sequence."""
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    if hasattr(value, "flatten"):
        return value.flatten().tolist()
    return [value] if isinstance(value, int | float) else value


Channels = Annotated[tuple[Number, ...] | None, BeforeValidator(_listed)]


class Driving(Settings):
    """How a user's model is built and called. docs/reference/commands.md describes each field."""

    arguments: dict[str, Any] = Field(default_factory=dict)
    loop: Loop | None = None
    layout: Layout | None = None
    steps: int | None = Field(default=None, ge=1, le=4096)
    output: int | str | None = None
    reduce: Reduction | None = None
    mean: Channels = None
    std: Channels = None
    spike: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    encoder: Encoder | None = None
    input_shape: Annotated[tuple[int, ...] | None, BeforeValidator(_listed)] = None
    population: bool = False
    weights_key: str | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.loop == "audit" and self.layout:
            raise InputError(
                "--loop audit gives the model one step [N, ...] at a time, and --layout gives it a whole "
                "sequence. Give one of the two."
            )
        if self.steps and not self.sequenced:
            raise InputError(
                "--steps needs --loop audit (the model takes one step per call) or --layout (it takes a "
                "sequence). If the model repeats the image itself, leave --steps out."
            )
        if self.encoder and not (self.sequenced and self.steps):
            raise InputError(
                "--encoder makes a sequence of spikes. Give its length with --steps T, and say how the model "
                "takes it: --loop audit (one step per call) or --layout (all steps at once)."
            )
        if self.input_shape is not None and not all(size > 0 for size in self.input_shape or [0]):
            raise InputError(f"--input-shape is {list(self.input_shape)}. Give sizes above 0, as in 1,28,28.")
        if self.std is not None and not all(deviation > 0 for deviation in self.std):
            raise InputError(f"--std is {list(self.std)}, but every deviation must be positive.")
        return self

    @property
    def given(self) -> dict[str, str]:
        """The flags that differ from their defaults, as the record shows them."""
        return {key: str(value) for key, value in self.model_dump(exclude_defaults=True).items()}

    @property
    def sequenced(self) -> bool:
        """Whether the audit builds the time axis."""
        return self.loop == "audit" or self.layout is not None
