"""The checks on range and layout that turn a user's arrays into inputs and labels."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.editions import edition
from spikeproof.data.formats.limits import MAX_CLASSES
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError
from spikeproof.records.input import (
    InputSpec,
    Kind,
    Range,
    Units,
    channel_axis,
    kind_of,
    rearranged,
    standard_order,
)

FRAME_AXES = 5
MAX_CHANNELS = 4
PICTURE_CHANNELS = (1, 3, 4)
# Undoing a normalization leaves errors near 1e-7, and resizing near 1e-6. A grey level is 4e-3.
RANGE_SLACK = 1e-5
# The brightest pixel of a set of 8-bit pictures lies above the first, and nearly always above the second.
DARK, BRIGHT = 16, 249
SAMPLES_TO_JUDGE_BY = 256
RANGE_ELSEWHERE = "(range= in Python, dataset.range in a recipe)"
GIVE_RANGE = f"If they are no images, give their range, as in --range -1,1 or 0,inf {RANGE_ELSEWHERE}."


class Form(NamedTuple):
    """What a reader found out about its samples. `Dataset.spec` adds the rest, and says what each field means."""

    axes: str
    range: Range
    units: Units
    scaled: bool = False
    given: str | None = None  # If it differs from `axes`.
    assumed: bool = False
    binned: bool = False  # The samples were made from recordings.
    are_counts: bool = False  # Pictures that hold only zeros and ones may as well be spike trains.

    @property
    def kind(self) -> Kind:
        return kind_of(self.axes, self.units)


COUNTS = (0.0, math.inf)
IMAGES = Form("CHW", (0.0, 1.0), "pixels", scaled=True)
FRAMES = Form("TCHW", COUNTS, "events", binned=True)


class Values(NamedTuple):
    """What an array held before it was stored. `given` is the order that its axes had, if that is known."""

    dtype: torch.dtype
    high: float
    are_counts: bool
    given: str | None
    are_faint: bool = False


def inputs_like(spec: InputSpec, array: Any, order: str, where: str) -> Tensor:
    """More samples of settled data, with their axes in that `order`, as float32 in the standard one."""
    x = as_tensor(array, where)
    if (found := list(x.shape[1:])) != (shape := list(spec.shape_in(order))):
        raise InputError(f"{where} has samples of shape {found}, and the model's data of {shape}.")
    is_whole, is_first = not x.is_floating_point(), edition(spec.readers).all_bytes_are_pixels
    # Bytes may stand in for pixels that came as floats, unless they are as small as counts.
    are_bytes = is_whole and spec.units == "pixels" and bool(spec.scaled or is_first or x.max() > DARK)
    x = x.byte() * 255 if are_bytes and x.dtype == torch.bool else x
    options = DataOptions(range=(0, 255) if are_bytes else spec.range)
    stored, _ = checked_samples(rearranged(x, order, spec.axes), where, options)
    x = to_float(stored, are_bytes)
    if spec.channel_ranges:
        check_channels(x, spec.axes, spec.channel_ranges, where)
    return x


def checked_samples(array: Any, where: str, options: DataOptions) -> tuple[Tensor, Values]:
    """Checked samples in the standard order of axes, as bytes where they fit. See `to_float`.

    The option `axes` says what order they have. Without it, the option `range` leaves them as they are. Without
    either they are images, whose channels may be first, last or absent, flat samples [N, D] or event frames.
    """
    x = as_tensor(array, where)
    if not 2 <= x.ndim <= FRAME_AXES:
        raise InputError(
            f"{where} has shape {list(x.shape)}. Expected the samples on the first axis and one to four more, "
            "as in images [N, C, H, W], signals [N, C, L] or frames [N, T, C, H, W]."
        )
    dtype, given = x.dtype, options.given_axes or (None if options.range else _picture_axes(x.shape[1:]))
    if given and len(given) != x.ndim - 1:
        raise InputError(
            f"--axes names {len(given)} axes ({given}), but a sample of {where} has the shape {list(x.shape[1:])}."
        )
    x = rearranged(x, given, standard_order(given)) if given else x
    if dtype == torch.bool:
        x = x.byte() * (255 if options.edition.all_bytes_are_pixels and x.ndim != FRAME_AXES else 1)
    low, high = (float(bound) for bound in x.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{where} holds NaN or infinite values. Remove or repair those samples.")
    is_whole = not x.is_floating_point()
    fits_bytes = is_whole and low >= 0 and high <= 255
    are_counts = low >= 0 and (
        is_whole or all(part.equal(part.round()) for part in x.split(SAMPLES_TO_JUDGE_BY))
    )
    are_frames = x.ndim == FRAME_AXES and "T" in (given or "T")
    are_events = are_frames or (are_counts and "T" in (given or ""))
    bounds = options.bounds or (COUNTS if are_events else (0, 255 if fits_bytes else 1))
    slack = 0 if is_whole else max(RANGE_SLACK, torch.finfo(dtype).eps) * max(1, abs(low), abs(high))
    if low < bounds[0] - slack or high > bounds[1] + slack:
        raise InputError(f"{where} ranges from {low:.4g} to {high:.4g}, {_advice(x, low, high, options)}")
    stored = x.byte() if fits_bytes else x.float()
    if low < bounds[0] or high > bounds[1]:
        stored = stored.clamp(*bounds)
    return stored.contiguous(), Values(dtype, high, are_counts, given, fits_bytes and _are_faint(stored))


def to_float(stored: Tensor, scaled: bool) -> Tensor:
    """A batch as the model takes it."""
    return stored.float().div_(255) if scaled and stored.dtype == torch.uint8 else stored.float()


def form_of(
    shape: tuple[int, ...], seen: Iterable[Values], options: DataOptions, where: str, notes: list[str]
) -> Form:
    """The form of a whole set, since one sample or one split may be darker than the rest."""
    seen = list(seen)
    are_counts, given = all(values.are_counts for values in seen), seen[0].given
    axes = standard_order(given) if given else usual_axes(shape, are_counts)
    form = Form(axes, IMAGES.range, "values", given=given, assumed=not options.axes, are_counts=are_counts)
    if "T" in axes and (are_counts or (len(axes) == 4 and not options.range)):
        return form._replace(range=options.bounds or COUNTS, units="events")
    if options.bounds:
        return form._replace(range=options.bounds)
    if "T" in axes and any(values.high > 1 + RANGE_SLACK for values in seen):
        raise InputError(f"{where} holds both counts and fractions. {GIVE_RANGE}")
    whole = [values for values in seen if not values.dtype.is_floating_point]
    high = max((values.high for values in whole), default=0)
    scaled = bool(whole) and (high > 1 or options.edition.all_bytes_are_pixels)
    are_bytes = all(values.dtype == torch.uint8 for values in whole)
    found = f"{where} holds whole numbers up to {high:g} in samples of shape {list(shape)}"
    are_faint = all(values.are_faint for values in whole)
    are_pixels = axes in ("CHW", "F") and _are_pixels(shape, high, are_bytes, given == "HW" and form.assumed)
    if scaled and not options.edition.all_bytes_are_pixels and (are_faint or not are_pixels):
        raise InputError(
            f"{found}, which do not look like 8-bit pictures. If they are, divide them by 255 and give floats. "
            + GIVE_RANGE
        )
    if scaled and not (are_bytes and high > BRIGHT and axes == "CHW" and shape[0] in PICTURE_CHANNELS):
        notes.append(f"{found}. They are taken for pixels, and divided by 255.")
    units: Units = "pixels" if axes in ("CHW", "F") else "values"
    return form._replace(units=units, scaled=scaled, are_counts=are_counts and not scaled)


def usual_axes(shape: tuple[int, ...], are_counts: bool) -> str:
    """The documented meaning of axes that nobody named. tonic gives spike trains as [T, 1, F]."""
    if len(shape) == 2:
        return "TF" if are_counts else "CL"
    if len(shape) == 3:
        return "TCF" if are_counts and shape[0] > MAX_CHANNELS and shape[1] == 1 else "CHW"
    return "TCHW" if len(shape) == 4 else "F"


def check_channels(x: Tensor, axes: str, ranges: tuple[Range, ...], where: str) -> None:
    """Refuse a batch [N, *axes] with a channel that leaves its own range."""
    channels = x.movedim(1 + channel_axis(axes), 0).flatten(1)
    if len(channels) != len(ranges):
        raise InputError(
            f"The range has {len(ranges)} pairs, and {where} has {len(channels)} channels in samples "
            f"{list(x.shape[1:])} with the axes {axes}. Give a pair for each, or name the axes with --axes."
        )
    lows, highs = channels.aminmax(dim=1)
    bounds = x.new_tensor(ranges)
    for channel in ((lows < bounds[:, 0]) | (highs > bounds[:, 1])).nonzero().flatten().tolist():
        raise InputError(
            f"Channel {channel} of {where} holds values from {lows[channel]:.4g} to {highs[channel]:.4g}, outside "
            f"its range {ranges[channel][0]:g},{ranges[channel][1]:g}. Give one that holds every value."
        )


def _are_faint(x: Tensor) -> bool:
    """Mostly zeros, and nine in ten of the rest nearly so. Counts of events are, however high a hot pixel gets."""
    some = x[:: math.ceil(len(x) / SAMPLES_TO_JUDGE_BY)]
    lit = int(some.count_nonzero())
    return 2 * lit < some.numel() and 10 * int((some > DARK).sum()) <= lit


def _are_pixels(shape: tuple[int, ...], high: float, are_bytes: bool, got_channel: bool) -> bool:
    """Bytes in the shape of a picture need only not be black. Anything less like one must also reach white."""
    if len(shape) == 1:
        return high > BRIGHT and any(math.sqrt(shape[0] / channels).is_integer() for channels in (1, 3))
    channels, height, width = shape
    is_picture = height == width if got_channel else channels in PICTURE_CHANNELS
    if are_bytes and is_picture:
        return high > DARK
    return high > BRIGHT and (is_picture or (are_bytes and min(height, width) > MAX_CHANNELS))


def as_labels(array: Any, where: str = "y") -> Tensor:
    """int64 class numbers [N], from integers, whole floats, a column, a row or one-hot rows."""
    y = as_tensor(array, where).cpu().double()
    if y.ndim == 2 and y.shape[1] > 1 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1).double()
    elif y.ndim == 2 and min(y.shape) > 1:
        raise InputError(
            f"{where} has shape {list(y.shape)}, but its rows are not one-hot. "
            "Give one class number per sample; for soft labels, that is their argmax."
        )
    if y.ndim not in (1, 2):
        raise InputError(f"{where} has shape {list(y.shape)}. Expected one class number per sample, [N].")
    y = y.flatten()
    faulty = ((y != y.round()) | (y < 0) | (y >= MAX_CLASSES)).nonzero()
    if len(faulty):
        first = int(faulty[0])
        raise InputError(
            f"{where}[{first}] is {float(y[first]):g}. Labels must be whole numbers from 0 to "
            f"{MAX_CLASSES - 1:,}. Number the classes from 0, and leave out unlabelled samples."
        )
    return y.long()


def as_tensor(array: Any, where: str) -> Tensor:
    if isinstance(array, list | tuple) and array and isinstance(array[0], Tensor):
        array = [item.detach().cpu().numpy() for item in array]
    try:
        tensor = array.detach() if isinstance(array, Tensor) else torch.from_numpy(_native(np.asarray(array)))
    except (TypeError, ValueError):
        found = getattr(array, "dtype", type(array).__name__)
        raise InputError(f"{where} is of type {found}. Expected a regular array of numbers.") from None
    tensor = tensor.to_dense()
    if tensor.is_complex():
        raise InputError(f"{where} holds complex numbers. Expected real ones.")
    if not tensor.numel():
        raise InputError(
            f"{where} is empty: its shape is {list(tensor.shape)}. Expected at least one sample."
        )
    # PyTorch can hardly compute with the wider unsigned types.
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def _native(array: np.ndarray) -> np.ndarray:
    """PyTorch takes neither foreign byte order, negative strides nor read-only memory."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])


def _picture_axes(shape: tuple[int, ...]) -> str | None:
    """The axes of a sample that looks like a picture, or frames, with no channels or with them last."""
    if len(shape) <= 2:
        return "HW" if len(shape) == 2 else None
    first, middle, last = shape[-3:]
    is_last = last <= MAX_CHANNELS < first or (first == middle > last and last in (1, 3))
    return "THWC"[-len(shape) :] if is_last else None


def _advice(x: Tensor, low: float, high: float, options: DataOptions) -> str:
    if options.bounds:
        return (
            f"outside the range {options.bounds[0]:g},{options.bounds[1]:g}. Give one that holds every value."
        )
    if x.ndim == FRAME_AXES and "T" in (options.axes or "T"):
        return (
            "but five axes mean event counts. Give each polarity a channel of its own, with counts of 0 or "
            f"more. If they are no counts, give their range, as in --range -1,1 {RANGE_ELSEWHERE}."
        )
    if low >= 0 and high > 255:
        remedy = "Divide by the largest possible value (65535 for 16-bit images)."
    elif low >= 0 and high > DARK:
        remedy = "These look like grey levels: divide by 255."
    else:
        remedy = (
            "They look normalized. Give the images as they were before normalization, and subtract the mean "
            "and divide by the deviation inside the model, so that ε is in pixel units."
        )
    return f"but images must be uint8, or floats in [0, 1]. {remedy} {GIVE_RANGE}"
