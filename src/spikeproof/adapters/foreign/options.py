"""What a user can say about how their model is built and driven."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from spikeproof.errors import InputError
from spikeproof.records.settings import Number, Settings


def _listed(value: Any) -> Any:
    """Read "a,b,c", an array or a lone value as a sequence."""
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    if hasattr(value, "flatten"):
        return value.flatten().tolist()
    return [value] if isinstance(value, int | float) else value


Channels = Annotated[tuple[Number, ...] | None, BeforeValidator(_listed)]


class ForeignOptions(Settings):
    """Each field is a flag of `spikeproof audit`, described in docs/reference/commands.md."""

    arguments: dict[str, Any] = Field(default_factory=dict)
    loop: Literal["model", "audit"] | None = None
    layout: Literal["TN", "NT", "T*N", "N*T"] | None = None
    steps: int | None = Field(default=None, ge=1, le=4096)
    output: int | str | None = None
    reduce: Literal["mean", "sum", "last", "max", "first"] | None = None
    mean: Channels = None
    std: Channels = None
    spike: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    encoder: Literal["poisson", "latency"] | None = None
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
