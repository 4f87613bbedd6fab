"""Catching neurons that are not driven through time as they expect."""

from torch import nn

from spikeproof.adapters.foreign.calling.axes import MORE, SampleAxis
from spikeproof.adapters.foreign.detection.layers import SpikeMap
from spikeproof.adapters.foreign.detection.survey import Survey
from spikeproof.adapters.foreign.libraries import takes_one_step, takes_samples_first, takes_sequence
from spikeproof.errors import InputError
from spikeproof.records.flags import Driving

NO_LOOP = (
    "The model's neurons take one time step per call, and a call of the model runs each of them once. Give "
    "--loop audit (with --steps T for still images) to have the audit run the time loop, or --loop model if one "
    "step is all."
)


def check_time_axis(model: nn.Module, fewer: Survey, more: Survey, options: Driving) -> None:
    """Refuse library neurons that get no time axis, or the wrong one. The libraries would raise no error."""
    modules = dict(model.named_modules())
    for name, calls in more.neuron_calls.items():
        current, smaller = calls[0][0], fewer.neuron_calls.get(name, calls)[0][0]
        if takes_sequence(modules[name]) and len(smaller) != len(current):
            raise InputError(
                f"{name or 'The model'} takes [T, N, ...], but is given the samples on its first axis and would "
                "take them for time steps. Give --layout TN, and --steps T for still images."
            )
        if takes_samples_first(modules[name]) and (
            smaller.shape[1:] != current.shape[1:] or current.ndim < 3
        ):
            raise InputError(
                f"{name or 'The model'} takes [N, T, ...], but is given {list(current.shape)} for {MORE} samples. "
                "Give --layout NT, and --steps T for still images."
            )
    once = [takes_one_step(modules[name]) and len(calls) == 1 for name, calls in more.neuron_calls.items()]
    if once and all(once) and options.loop is None:
        raise InputError(NO_LOOP)


def check_time_loop(spike_map: SpikeMap, options: Driving) -> None:
    """Refuse hand-made neurons that keep their state from call to call, if each is called only once."""
    spikes = spike_map.spikes.values()
    once = len({spike.layer for spike in spikes}) == len(spikes) and all(
        s.axis == SampleAxis() for s in spikes
    )
    if spikes and once and options.loop is None and options.layout is None:
        raise InputError(NO_LOOP)
