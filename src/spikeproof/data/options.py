"""The settings that decide how a data set is read."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from spikeproof.records.settings import Settings

Orientation = Literal["inivation", "cifar10-dvs"]
Bound = Annotated[float, Field(allow_inf_nan=True)]


class DataOptions(Settings):
    frames: int = Field(default=4, ge=1, le=1024)
    """The number of frames that an event recording becomes."""
    binning: Literal["count", "time"] = "count"
    """Whether the frames of a recording hold equally many events, or last equally long."""
    binary: bool = False
    """Mark each pixel that had an event, instead of counting its events."""
    size: int | None = Field(default=None, ge=1, le=2048)
    """The side of the square that image files and recordings are brought to. Arrays are left as they are."""
    orientation: Orientation | None = None
    """How a DVS128's AEDAT 2.0 files are read. The default is `inivation`, except for those of CIFAR10-DVS."""
    range: tuple[Bound, Bound] | None = None
    """The lowest and highest possible value, as in `-1,1` or `0,inf`. Arrays are then taken as they stand."""
    classes: list[str] | None = None
    """The names of all classes in the order of the model's outputs, for data that names only some of them."""
    skip_bad: bool = False
    """Skip and count damaged files, instead of stopping at the first."""
    root: str | None = None
    """The folder in which a named data set is looked for, and to which it is downloaded."""
    split_seed: int = Field(default=0, ge=0)
    """The seed of the split of data that comes without one."""
    workers: int | None = Field(default=None, ge=0, le=256)
    """The number of processes that decode files. The default is one per core, up to 16, and 0 starts none."""

    # The edition of the readers. It rises when they give other samples or labels for the same files.
    readers: ClassVar[int] = 2

    @field_validator("range", "classes", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        return [str(part) for part in value] if isinstance(value, list | tuple) else value

    @field_validator("range")
    @classmethod
    def _check_range(cls, bounds: tuple[float, float] | None) -> tuple[float, float] | None:
        if bounds and not bounds[0] < bounds[1]:
            raise ValueError(f"Expected LOW,HIGH with LOW below HIGH, found {bounds[0]:g},{bounds[1]:g}.")
        return bounds

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, names: list[str] | None) -> list[str] | None:
        if names is not None and len(set(names)) < max(len(names), 2):
            raise ValueError("Expected two or more names, and each of them once.")
        return names

    def as_read_before(self, readers: int, orientation: Orientation | None) -> "DataOptions":
        """These options for a run whose data was read by that edition of the readers, in that orientation."""
        edition = FirstReaders if readers == 1 else DataOptions
        return edition.model_validate(self.model_dump() | {"orientation": self.orientation or orientation})


class FirstReaders(DataOptions):
    """The reading of spikeproof 0.1.0, which a run that was trained on it needs in order to see the same samples.

    Every AEDAT 2.0 record is a pixel of CIFAR10-DVS, the cameras of an AEDAT 3.1 file are merged, all whole
    numbers up to 255 are pixels, and a doubtful label table is guessed at.
    """

    readers: ClassVar[int] = 1
