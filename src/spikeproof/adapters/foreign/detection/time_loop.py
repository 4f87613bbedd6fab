"""Catching neurons that are not driven through time as they expect."""

from torch import nn

from spikeproof.adapters.foreign.calling.axes import MORE, SampleAxis
from spikeproof.adapters.foreign.detection.activations import Survey
from spikeproof.adapters.foreign.detection.layers import Plan
from spikeproof.adapters.foreign.detection.thresholds import two_valued
from spikeproof.adapters.foreign.libraries import takes_one_step, takes_samples_first, takes_sequence
from spikeproof.adapters.foreign.options import ForeignOptions
from spikeproof.errors import InputError

NO_LOOP = (
    "The model's neurons take one time step per call, and a call of the model runs each of them once. Give "
    "--loop audit (with --steps T for still images) to have the audit run the time loop, or --loop model if one "
    "step is all."
)


def check_time_axis(model: nn.Module, fewer: Survey, more: Survey, options: ForeignOptions) -> None:
    """Neither fault raises an error in the library. The model just computes something else."""
    modules = dict(model.named_modules())
    for name, calls in more.neuron_calls.items():
        twin = fewer.neuron_calls.get(name, calls)
        if takes_sequence(modules[name]) and len(twin[0][0]) != len(calls[0][0]):
            raise InputError(
                f"{name or 'The model'} takes [T, N, ...], but is given the samples on its first axis and would "
                "take them for time steps. Give --layout TN, and --steps T for still images."
            )
        current = calls[0][0]
        mislaid = len(twin[0][0]) == len(current) and twin[0][0].shape != current.shape
        if takes_samples_first(modules[name]) and (mislaid or current.ndim < 3):
            raise InputError(
                f"{name or 'The model'} takes [N, T, ...], but is given {list(current.shape)} for {MORE} samples. "
                "Give --layout NT, and --steps T for still images."
            )
    once = [takes_one_step(modules[name]) and len(calls) == 1 for name, calls in more.neuron_calls.items()]
    if once and all(once) and options.loop is None:
        raise InputError(NO_LOOP)


def check_time_loop(plan: Plan, options: ForeignOptions) -> None:
    """For hand-made neurons that keep their state from call to call."""
    single = [spike.layer.calls == 1 and spike.axis == SampleAxis() for spike in plan.spikes.values()]
    if single and all(single) and options.loop is None and options.layout is None:
        raise InputError(NO_LOOP)


def smooth_neurons(survey: Survey, plan: Plan) -> list[str]:
    """The neurons whose output is not made of spikes, as with SpikingJelly's `spiking=False`."""
    return [
        name
        for name, calls in survey.neuron_calls.items()
        if not all(two_valued(output, or_constant=True) for _, output in calls)
        and not any(layer.module == name for layer in plan.layers)
    ]
