"""What a user's own loop does to a batch before the model sees it: normalizing, reshaping and encoding."""

import torch
from torch import Tensor

from spikeproof.data.arrays import MAX_CHANNELS
from spikeproof.errors import InputError
from spikeproof.nn.encoders import latency_spikes, poisson_spikes
from spikeproof.records.flags import Driving
from spikeproof.records.input import channel_axis, rearranged, standard_order

FRAME_AXES, SEQUENCE_AXES = 5, 3
ENCODERS = {"poisson": poisson_spikes, "latency": latency_spikes}


def model_input(x: Tensor, options: Driving, taken: str | None = None) -> Tensor:
    """x: [N, ...] in the units of the data. Where the audit builds the time axis, the result is [T, N, ...].

    `taken` is the model's order of the axes, where they are named. x then has them in the standard order.
    """
    timed = has_time(x, options, taken)
    channels = 1 + (channel_axis(standard_order(taken)) if taken else timed)
    if options.mean is not None:
        x = x - _per_channel("--mean", options.mean, x, channels)
    if options.std is not None:
        x = x / _per_channel("--std", options.std, x, channels)
    if taken:
        order = "T" + taken.replace("T", "") if timed and options.sequenced else taken
        x, timed = rearranged(x, standard_order(taken), order), order[0] == "T"
    if options.input_shape is not None:
        x, timed = _reshaped(x, options.input_shape, timed, options)
    if not options.sequenced:
        return x
    if timed:
        if options.encoder:
            raise InputError("--encoder is for still inputs, and the data has a time axis. Leave it out.")
        if options.steps not in (None, x.shape[1]):
            raise InputError(
                f"--steps is {options.steps}, but the data has {x.shape[1]} frames. Leave it out."
            )
        return x.transpose(0, 1)
    if options.steps is None:
        raise InputError("The data has no time axis. Say for how many steps the model sees it: --steps T.")
    return (
        ENCODERS[options.encoder](x, options.steps) if options.encoder else x.expand(options.steps, *x.shape)
    )


def laid_out(sequence: Tensor, layout: str) -> Tensor:
    """[T, N, ...] in the order that `layout` names. With a `*`, the two axes are folded into one."""
    sequence = sequence if layout[0] == "T" else sequence.transpose(0, 1)
    return sequence.flatten(0, 1) if "*" in layout else sequence


def has_time(x: Tensor, options: Driving, taken: str | None = None) -> bool:
    """Whether axis 1 is time. It is for frames, and for [N, T, F] unless --steps asks for a repetition."""
    if taken:
        return "T" in taken
    if may_be_sequence(x) and options.sequenced and not options.encoder:
        return options.steps is None or (options.steps, x.ndim) == (x.shape[1], SEQUENCE_AXES)
    return x.ndim == FRAME_AXES


def may_be_sequence(x: Tensor) -> bool:
    """[N, T, F], or [N, T, 1, F] as tonic frames sound. Either may as well be a signal with channels."""
    return x.ndim == SEQUENCE_AXES or (
        x.ndim == SEQUENCE_AXES + 1 and x.shape[2] == 1 and x.shape[1] > MAX_CHANNELS
    )


def _reshaped(x: Tensor, shape: tuple[int, ...], timed: bool, options: Driving) -> tuple[Tensor, bool]:
    """`shape` is that of one step if it can be, and otherwise that of a whole sample."""
    for kept in (2, 1) if timed else (1,):
        try:
            shaped = x.reshape(*x.shape[:kept], *shape)
        except RuntimeError:
            continue
        return shaped, kept == 2 or (len(shape) > 1 and options.steps is None)
    sizes = f"{x[0].numel():,} values" + (f", {x[0, 0].numel():,} in each step" if timed else "")
    raise InputError(
        f"--input-shape is {list(shape)}, but a sample has the shape {list(x.shape[1:])} with {sizes}. "
        "Give a shape that holds as many."
    )


def _per_channel(flag: str, values: tuple[float, ...], x: Tensor, axis: int) -> Tensor:
    if len(values) not in (1, x.shape[axis]):
        raise InputError(
            f"{flag} has {len(values)} values, and the data has {x.shape[axis]} channel(s). "
            "Give one value or one for each channel, or say where the channels are with --axes."
        )
    return torch.tensor(values, dtype=x.dtype, device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
