"""What an input is: its axes, range, units, binning and split. Runs, audits and exports all store this one value.

Axes are letters, one for each axis of a sample. Inside spikeproof a sample always has them in the *standard* order:
time first, and channels before height and width. A user's data and a user's model may each have another order.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from spikeproof.errors import InputError

Kind = Literal["image", "frames", "signal", "spikes", "features"]
Units = Literal["pixels", "events", "values"]
Orientation = Literal["inivation", "cifar10-dvs"]
Range = tuple[float, float]
Array = TypeVar("Array")  # of NumPy or PyTorch

LETTERS = {"T": "time", "C": "channels", "H": "height", "W": "width", "L": "length", "F": "features"}
# Between the values for one channel and those for the next, in a range or an ε.
NEXT_CHANNEL = ":"


def standard_order(axes: str) -> str:
    """The order in which spikeproof holds samples with these axes. A grey picture gains its channel."""
    time, rest = "T" * ("T" in axes), axes.replace("T", "")
    if {"H", "W"} <= set(rest) <= set("CHW"):
        return time + "CHW"
    return time + ("CL" if set(rest) <= set("CL") and "L" in rest else rest)


def kind_of(axes: str, units: Units) -> Kind:
    if axes.endswith("CHW"):
        return "frames" if "T" in axes else "image"
    if "T" in axes and units == "events":
        return "spikes"
    return "signal" if axes == "CL" else "features"


def rearranged(batch: Array, axes: str, wanted: str) -> Array:
    """A view of the batch [N, *axes] as [N, *wanted]. An axis that only one of them has is of size one."""
    x: Any = batch
    for letter in (letter for letter in axes if letter not in wanted):
        x, axes = x.squeeze(1 + axes.index(letter)), axes.replace(letter, "")
    for letter in (letter for letter in wanted if letter not in axes):
        x, axes = x[:, None], letter + axes
    if axes == wanted:
        return x
    order = (0, *(1 + axes.index(letter) for letter in wanted))
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)


def read_ranges(value: Any) -> Any:
    """Text such as "-1,1" or "-1,1:0,5" as a pair, or as a pair for each channel."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    pairs = [[bound.strip() for bound in pair.split(",")] for pair in value.split(NEXT_CHANNEL)]
    return pairs[0] if len(pairs) == 1 else pairs


def hull(ranges: Any) -> Range:
    """The least range that holds a pair, or the pairs of all channels."""
    pairs = ranges if isinstance(ranges[0], tuple | list) else [ranges]
    return min(low for low, _ in pairs), max(high for _, high in pairs)


# JSON has no infinity, so a range is stored as `--range` spells it.
_StoredRange = Annotated[
    Range,
    BeforeValidator(read_ranges),
    PlainSerializer(lambda pair: f"{pair[0]!r},{pair[1]!r}"),
]


class Binning(BaseModel):
    """How recordings became frames."""

    model_config = ConfigDict(frozen=True)

    frames: int
    """The number of frames in a recording."""
    by: Literal["count", "time"]
    """Whether they hold equally many events, or last equally long."""
    binary: bool = False
    """Whether a pixel's events are marked, and not counted."""
    orientation: Orientation | None = None
    """How a DVS128's AEDAT 2.0 files were read."""


class DataSplit(BaseModel):
    """The data and its test samples. It reveals no sample."""

    model_config = ConfigDict(frozen=True)

    data: str
    """The data set's name."""
    data_hash: str
    """A hash of all its content."""
    name: str
    """The name of its split into training and test samples."""
    hash: str
    """A hash of that split."""
    seed: int | None = None
    """The seed of the split, if the data came without one."""
    samples: int | None = None
    """The number of samples on both sides."""


class InputSpec(BaseModel):
    """What a model's input is."""

    model_config = ConfigDict(frozen=True)

    shape: tuple[int, ...]
    """The shape of one sample, in the order of `axes`."""
    axes: str
    """A letter for each axis, in the standard order, such as `CHW`, `TCHW`, `TF` or `CL`."""
    given: str
    """The order of the axes in the user's arrays."""
    taken: str
    """The order in which the model takes them."""
    assumed: bool = False
    """Whether the axes follow from the shape alone, because neither a file nor a flag names them."""
    range: _StoredRange
    """The lowest and the highest possible value."""
    channel_ranges: tuple[_StoredRange, ...] = ()
    """The range of each channel, if they differ."""
    units: Units
    """What a value, and so ε, measures. Events are whole counts."""
    scaled: bool = False
    """Whether the samples were bytes that were divided by 255."""
    size: int | None = None
    """The side of the square that files were brought to."""
    binning: Binning | None = None
    """How the frames were made, if they came from recordings."""
    readers: int = 2
    """The edition of the data readers."""
    split: DataSplit | None = None
    """Which data it is, and how that was split."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.axes, self.units)

    @property
    def timed(self) -> bool:
        """Whether the first axis of a sample is time."""
        return "T" in self.axes

    @property
    def channel_axis(self) -> int:
        """In a sample: that of the channels, or else that of the features."""
        return channel_axis(self.axes)

    @property
    def time_is_known(self) -> bool:
        """Whether the axes were named, or are frames whose shape fits no other order."""
        if not self.assumed or len(self.shape) != 4:
            return self.timed and not self.assumed
        steps, channels, height, width = self.shape
        # Two polarities in front would pass for two steps.
        has_steps = steps > 2 or (channels <= 2 and height == width and self.given == self.axes)
        return has_steps and min(height, width) > 1 and channels <= (4 if height == width else 2)

    def unknown_time(self) -> InputError:
        shape = list(self.shape_in(self.given))
        first, last = {2: ("TF", "FT"), 3: ("TCF", "CFT")}.get(len(shape), ("TCHW", "CHWT"))
        return InputError(
            f"shift moves events along the axis of time, and samples {shape} do not show which that is. Name their "
            f"axes: --axes {first} if time comes first, or --axes {last} if it comes last (axes= in Python, "
            "dataset.axes in a recipe)."
        )

    @property
    def named_order(self) -> str | None:
        """`taken`, unless the model gets samples as they stand and nobody has said what their axes are."""
        return None if self.assumed and self.taken == self.axes else self.taken

    def shape_in(self, order: str) -> tuple[int, ...]:
        return tuple(self.shape[self.axes.index(letter)] for letter in order)

    def as_taken(self, batch: Array) -> Array:
        """From the standard order to the model's."""
        return rearranged(batch, self.axes, self.taken)

    def from_taken(self, batch: Array) -> Array:
        return rearranged(batch, self.taken, self.axes)


def channel_axis(axes: str) -> int:
    return next((axes.index(letter) for letter in "CF" if letter in axes), len(axes) - 1)
