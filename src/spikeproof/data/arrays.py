"""The checks on range and layout that turn a user's arrays into inputs and labels."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.formats.limits import MAX_CLASSES
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError

Kind = Literal["image", "frames", "signal", "spikes", "features"]
Range = tuple[float, float]

FRAME_AXES = 5
MAX_CHANNELS = 4
PICTURE_CHANNELS = (1, 3, 4)
MAX_SIGNAL_CHANNELS = 16
# Undoing a normalization leaves errors near 1e-7, and resizing near 1e-6. A grey level is 4e-3.
ROUNDING = 1e-5
# The brightest pixel of a set of 8-bit pictures lies above the first, and nearly always above the second.
DARK, BRIGHT = 16, 249
SAMPLES_TO_JUDGE_BY = 256
RANGE_ELSEWHERE = "(range= in Python, dataset.range in a recipe)"
GIVE_RANGE = f"If they are no images, give their range, as in --range -1,1 or 0,inf {RANGE_ELSEWHERE}."


class Form(NamedTuple):
    """What the samples are, the range of their values, and whether their bytes were divided by 255.

    Samples of two axes are taken for grey images and get a channel. `given_kind` says what they are without it.
    """

    kind: Kind
    range: Range
    scaled: bool = False
    given_kind: Kind | None = None


IMAGES = Form("image", (0.0, 1.0), scaled=True)
FRAMES = Form("frames", (0.0, math.inf))


class Values(NamedTuple):
    """What an array held before it was stored."""

    dtype: torch.dtype
    high: float
    are_counts: bool
    axes: int
    are_faint: bool = False


def as_inputs(array: Any, where: str = "x", options: DataOptions | None = None) -> Tensor:
    """float32 inputs for a model whose data is known, so that whole numbers above 1 need not look like pixels."""
    options = options or DataOptions()
    stored, values = checked_samples(array, where, options)
    are_pixels = options.range is None and stored.ndim != FRAME_AXES
    return to_float(stored, are_pixels and (values.high > 1 or options.readers == 1))


def checked_samples(array: Any, where: str, options: DataOptions) -> tuple[Tensor, Values]:
    """Checked samples, as bytes where they fit, which takes a quarter of the memory. See `to_float`.

    With the option `range` their axes stay as they are. Without it they are images in [0, 1] or in bytes, whose
    channels may be first, last or absent, or flat samples [N, D] of that range, or event frames [N, T, C, H, W].
    """
    x = _as_tensor(array, where)
    if not 2 <= x.ndim <= FRAME_AXES:
        raise InputError(
            f"{where} has shape {list(x.shape)}. Expected the samples on the first axis and one to four more, "
            "as in images [N, C, H, W], signals [N, C, L] or frames [N, T, C, H, W]."
        )
    dtype, axes = x.dtype, x.ndim
    x = x if options.range else _channels_first(x)
    if dtype == torch.bool:
        x = x.byte() * (255 if options.readers == 1 and x.ndim != FRAME_AXES else 1)
    low, high = (float(bound) for bound in x.aminmax())
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(f"{where} holds NaN or infinite values. Remove or repair those samples.")
    is_whole = not x.is_floating_point()
    fits_bytes = is_whole and low >= 0 and high <= 255
    bounds = options.range or (FRAMES.range if x.ndim == FRAME_AXES else (0, 255 if fits_bytes else 1))
    slack = 0 if is_whole else max(ROUNDING, torch.finfo(dtype).eps) * max(1, abs(low), abs(high))
    if low < bounds[0] - slack or high > bounds[1] + slack:
        raise InputError(f"{where} ranges from {low:.4g} to {high:.4g}, {_advice(x, low, high, options)}")
    stored = x.byte() if fits_bytes else x.float()
    if low < bounds[0] or high > bounds[1]:
        stored = stored.clamp(*bounds)
    # Rounding copies the array, so it is tried only where the samples may be spike trains.
    are_counts = low >= 0 and (is_whole or (1 in (axes - 2, x.shape[-2]) and torch.equal(x, x.round())))
    return stored.contiguous(), Values(dtype, high, are_counts, axes, fits_bytes and _are_faint(stored))


def to_float(stored: Tensor, scaled: bool) -> Tensor:
    """A batch as the model takes it."""
    return stored.float().div_(255) if scaled and stored.dtype == torch.uint8 else stored.float()


def form_of(
    shape: tuple[int, ...], seen: Iterable[Values], options: DataOptions, where: str, notes: list[str]
) -> Form:
    """The form of a whole set, since one sample or one split may be darker than the rest."""
    seen = list(seen)
    are_counts = all(values.are_counts for values in seen)
    kind = kind_of_samples(shape, are_counts)
    if options.range or kind == "frames":
        return Form(kind, options.range or FRAMES.range)
    whole = [values for values in seen if not values.dtype.is_floating_point]
    high = max((values.high for values in whole), default=0)
    scaled = bool(whole) and (high > 1 or options.readers == 1)
    got_channel = all(values.axes == 3 for values in seen)
    are_bytes = all(values.dtype == torch.uint8 for values in whole)
    found = f"{where} holds whole numbers up to {high:g} in samples of shape {list(shape)}"
    are_faint = all(values.are_faint for values in whole)
    if scaled and options.readers > 1 and (are_faint or not _are_pixels(shape, high, are_bytes, got_channel)):
        raise InputError(
            f"{found}, which do not look like 8-bit pictures. If they are, divide them by 255 and give floats. "
            + GIVE_RANGE
        )
    if scaled and not (are_bytes and high > BRIGHT and kind == "image" and shape[0] in PICTURE_CHANNELS):
        notes.append(f"{found}. They are taken for pixels, and divided by 255.")
    given_kind = kind_of_samples(shape[1:], are_counts and not scaled) if got_channel else None
    return Form(kind, IMAGES.range, scaled, given_kind)


def kind_of_samples(shape: tuple[int, ...], are_counts: bool) -> Kind:
    """Two axes are a signal [C, L] if the first is short, and otherwise steps by features [T, F].

    tonic gives spike trains as [T, 1, F].
    """
    if are_counts and len(shape) == 3 and shape[0] > MAX_CHANNELS and shape[1] == 1:
        return "spikes"
    if len(shape) != 2:
        return "frames" if len(shape) == 4 else "image" if len(shape) == 3 else "features"
    if are_counts:
        return "spikes"
    return "signal" if shape[0] <= MAX_SIGNAL_CHANNELS and shape[0] < shape[1] else "features"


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
    y = _as_tensor(array, where).cpu().double()
    if y.ndim == 2 and min(y.shape) > 1:
        y = _undo_one_hot(y, where)
    elif y.ndim == 2 and y.shape[1] > 1 and _is_one_hot(y):
        y = y.argmax(1).double()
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


def _as_tensor(array: Any, where: str) -> Tensor:
    if isinstance(array, list | tuple) and array and isinstance(array[0], Tensor):
        array = [item.detach().cpu().numpy() for item in array]
    try:
        tensor = array.detach() if isinstance(array, Tensor) else torch.from_numpy(_native(np.asarray(array)))
    except (TypeError, ValueError):
        found = getattr(array, "dtype", type(array).__name__)
        raise InputError(f"{where} is of type {found}. Expected a regular array of numbers.") from None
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


def _channels_first(x: Tensor) -> Tensor:
    if x.ndim <= 3:
        return x.unsqueeze(1) if x.ndim == 3 else x
    first, middle, last = x.shape[-3:]
    is_last = last <= MAX_CHANNELS < first or (first == middle > last and last in (1, 3))
    return x.movedim(-1, -3) if is_last else x


def _advice(x: Tensor, low: float, high: float, options: DataOptions) -> str:
    if options.range:
        return (
            f"outside the range {options.range[0]:g},{options.range[1]:g}. Give one that holds every value."
        )
    if x.ndim == FRAME_AXES:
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


def _is_one_hot(y: Tensor) -> bool:
    return bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def _undo_one_hot(y: Tensor, where: str) -> Tensor:
    if not _is_one_hot(y):
        raise InputError(
            f"{where} has shape {list(y.shape)}, but its rows are not one-hot. "
            "Give one class number per sample; for soft labels, that is their argmax."
        )
    return y.argmax(1).double()
