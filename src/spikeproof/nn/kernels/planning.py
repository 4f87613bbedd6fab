"""Describing one call of a neuron, with its backward pass, to the kernels."""

from collections.abc import Callable, Hashable

from torch import Tensor

from spikeproof.nn.adaptive import assg_scale
from spikeproof.nn.gradients import GradientRun
from spikeproof.nn.kernels.dynamics import ASSG, SHAPES, TRIANGLE, Dynamics
from spikeproof.nn.kernels.fused import KernelPlan
from spikeproof.nn.step import Neuron


def neuron_plan(
    neuron: Neuron,
    run: GradientRun,
    layer_key: Hashable,
    like: Tensor,
    reference: Callable[[Tensor], Tensor] | None,
    detach_reset: bool = False,
    detach_membrane: bool = False,
    coarse: bool = False,
) -> KernelPlan:
    """The call for membranes in the shape of `like`. `reference` gives the same spikes in plain PyTorch."""
    assert neuron.plain
    gradient = run.gradient
    shape, setting = SHAPES.get(gradient.name, TRIANGLE), gradient.setting or 1.0
    dynamics = Dynamics(
        leak=float(neuron.leak),
        threshold=float(neuron.threshold),
        start=float(neuron.leak * neuron.initial),
        hard_reset=neuron.hard_reset,
        detach_reset=detach_reset,
        detach_membrane=detach_membrane or gradient.rate_based,
        surrogate=shape,
        setting=assg_scale(setting) if shape == ASSG else setting,
    )
    if shape != ASSG:
        return KernelPlan(dynamics, (None, None), False, reference)
    kept = run.statistics(layer_key, like, sample_axis=1, coarse=coarse and like.is_cpu)
    return KernelPlan(dynamics, (kept.mean, kept.deviation), run.updating, None)
