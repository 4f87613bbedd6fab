"""The settings that decide how a data set is read."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, field_validator

from spikeproof.data.classes import numbers
from spikeproof.data.editions import CURRENT, Edition, edition
from spikeproof.data.formats.limits import MAX_CLASSES
from spikeproof.records.input import LETTERS, InputSpec, Orientation, Range, hull, read_ranges, standard_order
from spikeproof.records.settings import Settings

Bound = Annotated[float, Field(allow_inf_nan=True)]
# Its square, summed over any input, still fits in float32.
LARGEST_BOUND = 1e12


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
    range: tuple[Bound, Bound] | tuple[tuple[Bound, Bound], ...] | None = None
    """The lowest and highest possible value, as in `-1,1` or `0,inf`, or each channel's, as in `-1,1:0,5`. Arrays
    are then taken as they stand.
    """
    axes: str | None = None
    """A sample's axes, as in `HWC` or `CHWT`: Time, Channels, Height, Width, Length and Features."""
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

    _edition: Edition = PrivateAttr(CURRENT)

    @field_validator("classes", mode="before")
    @classmethod
    def _list_classes(cls, value: Any) -> Any:
        """A number stands for that many classes without names."""
        if isinstance(value, int | str) and str(value).isdecimal() and int(value) <= MAX_CLASSES:
            return numbers(int(value))
        if isinstance(value, str):
            return [part.strip() for part in value.split(",")]
        return [str(part) for part in value] if isinstance(value, list | tuple) else value

    @field_validator("range", mode="before")
    @classmethod
    def _check_range(cls, value: Any) -> Any:
        if value is None:
            return None
        try:
            ranges = read_ranges(value)
            each = isinstance(ranges[0], list | tuple)
            pairs = [(float(low), float(high)) for low, high in (ranges if each else [ranges])]
        except (TypeError, ValueError, LookupError):
            raise ValueError(
                f"Expected LOW,HIGH or such a pair for each channel, found {value!r:.80}."
            ) from None
        for low, high in pairs:
            if not low < high:
                raise ValueError(f"Expected LOW,HIGH with LOW below HIGH, found {low:g},{high:g}.")
            if any(LARGEST_BOUND < abs(bound) < math.inf for bound in (low, high)):
                raise ValueError(f"A bound may be up to {LARGEST_BOUND:g} in size. For no bound, write inf.")
        return pairs[0] if len(set(pairs)) == 1 else pairs

    @field_validator("axes")
    @classmethod
    def _check_axes(cls, text: str | None) -> str | None:
        if text is None:
            return None
        orders = [
            order.removeprefix("N") for order in text.upper().replace(",", "").replace(" ", "").split(":")
        ]
        for order in orders:
            if not 1 <= len(set(order) & LETTERS.keys()) == len(order) <= 4:
                listed = ", ".join(f"{letter} ({meaning})" for letter, meaning in LETTERS.items())
                raise ValueError(
                    f"Found {text!r}. Give each of a sample's one to four axes its own letter, as in HWC: {listed}."
                )
        if len(orders) > 2 or sorted(standard_order(orders[0])) != sorted(standard_order(orders[-1])):
            raise ValueError(f"Found {text!r}. Expected the data's axes and then the model's, as in HWC:CHW.")
        return ":".join(orders)

    @field_validator("classes")
    @classmethod
    def _check_classes(cls, names: list[str] | None) -> list[str] | None:
        if names is not None and len(set(names)) < max(len(names), 2):
            raise ValueError("Expected two or more names, and each of them once.")
        return names

    @property
    def bounds(self) -> Range | None:
        """The range that holds those of all channels."""
        return hull(self.range) if self.range else None

    @property
    def channel_ranges(self) -> tuple[Range, ...]:
        return tuple(pair for pair in self.range or () if isinstance(pair, tuple))

    @property
    def given_axes(self) -> str | None:
        """The order of the axes in the user's arrays."""
        return self.axes and self.axes.partition(":")[0]

    @property
    def taken_axes(self) -> str | None:
        """The order in which the user's model takes them."""
        return self.axes and self.axes.rpartition(":")[2]

    @property
    def edition(self) -> Edition:
        return self._edition

    def as_read_before(self, readers: int, orientation: Orientation | None) -> "DataOptions":
        """These options for a run whose data was read by that edition of the readers, in that orientation."""
        options = self.model_copy(update={"orientation": self.orientation or orientation})
        options._edition = edition(readers)
        return options

    def for_inputs(self, spec: InputSpec) -> "DataOptions":
        """These options, with those that the user left open set so that the data becomes such inputs."""
        implied: dict[str, Any] = {"size": spec.size, "split_seed": spec.split and spec.split.seed}
        if binning := spec.binning:
            implied |= {"frames": binning.frames, "binning": binning.by, "binary": binning.binary}
        if spec.units == "values" or spec.range not in ((0, 1), (0, math.inf)) or spec.channel_ranges:
            implied["range"] = spec.channel_ranges or spec.range
        elif spec.units == "events" and (spec.kind == "spikes" or spec.range == (0, 1)):
            implied["range"] = spec.range
        if (
            not spec.assumed
            and not binning
            and not (spec.given == spec.axes and spec.axes in ("CHW", "TCHW"))
        ):
            implied["axes"] = f"{spec.given}:{spec.axes}"
        given = {key: value for key, value in implied.items() if value} | self.model_dump(exclude_unset=True)
        return DataOptions.model_validate(given).as_read_before(
            spec.readers, binning.orientation if binning else None
        )
