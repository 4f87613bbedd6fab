"""The operators joined to autograd: the neuron alone, and batch norm, neuron and pooling in one.

Each saves only its input, and owns every tensor that it returns, so any number of passes may be alive.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeproof.nn.kernels.affine import scale_and_shift
from spikeproof.nn.kernels.dynamics import RAMP, Dynamics
from spikeproof.nn.kernels.operators import ops

Statistics = tuple[Tensor, Tensor] | tuple[None, None]


class KernelPlan(NamedTuple):
    """One call of a neuron."""

    dynamics: Dynamics
    statistics: Statistics  # ASSG's means and deviations
    updating: bool  # whether the forward pass updates them
    reference: Callable[[Tensor], Tensor] | None  # the same spikes in plain PyTorch
    jitter: Tensor | None = None  # added to the first membrane; laid out as the reference's currents


def ramp_plan(ceiling: float, ramp: Callable[[Tensor], Tensor], push: Tensor | None = None) -> KernelPlan:
    """A ReLU clipped at `ceiling`, as a neuron that carries nothing from step to step. `push` moves one step."""
    dynamics = Dynamics(0.0, float(ceiling), 0.0, True, True, True, RAMP, 1.0)
    return KernelPlan(dynamics, (None, None), False, ramp if push is None else lambda x: ramp(x + push), push)


def fire(currents: Tensor, plan: KernelPlan) -> Tensor:
    """Spikes for currents [T, ...]."""
    if plan.jitter is not None:
        plan = plan._replace(jitter=plan.jitter.contiguous())
    return _Fire.apply(currents, plan)


def normalize_and_fire(x: Tensor, norm: nn.BatchNorm2d, steps: int, pooled: bool, plan: KernelPlan) -> Tensor:
    """pool(LIF(norm(x))) for x: [T, N, H, W, C], or [1, N, H, W, C] if it is the same at every step."""
    statistics = _statistics(x.detach(), norm)
    options = _BlockOptions(norm.eps, norm.training, steps, pooled)
    if plan.jitter is not None:
        plan = plan._replace(jitter=plan.jitter.movedim(1, -1).contiguous())
    return _NormalizeAndFire.apply(x, norm.weight, norm.bias, *statistics, options, plan)


def _statistics(x: Tensor, norm: Any) -> tuple[Tensor, ...]:
    """The mean and variance to normalize by, and the scale and shift that do so."""
    weights = norm.weight.detach(), norm.bias.detach()
    if not norm.training:
        moments = norm.running_mean.clone(), norm.running_var.clone()
        return *moments, *scale_and_shift(*weights, *moments, norm.eps)
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    return ops.batch_statistics(x, *weights, *running, norm.momentum, norm.eps)


def _spikes(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, steps: int, pooled: bool, plan: KernelPlan
) -> Tensor:
    if plan.updating:
        return ops.fire_and_track(
            x, scale, shift, plan.jitter, *plan.statistics, steps, pooled, *plan.dynamics
        )
    return ops.fire(x, scale, shift, plan.jitter, None, None, steps, pooled, *plan.dynamics)


def _differentiable_gradients(ctx: Any, rebuild: Callable, inputs: tuple, upstream: Tensor) -> tuple:
    """The backward pass under `create_graph`, which needs the reference to be differentiated again."""
    if ctx.plan.reference is None:
        raise RuntimeError(
            "Second derivatives under ASSG need the reference path. "
            "Run the forward pass within `spikeproof.nn.backend.reference_kernels()`."
        )
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(rebuild(*inputs), wanted, upstream, create_graph=True))
    return tuple(next(found) if tensor.requires_grad else None for tensor in inputs)


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, currents: Tensor, plan: KernelPlan) -> Tensor:
        ctx.save_for_backward(currents)
        ctx.plan = plan
        return _spikes(currents, None, None, currents.shape[0], False, plan)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        plan, (currents,) = ctx.plan, ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, plan.reference, (currents,), upstream), None
        gradient, _ = ops.fire_backward(
            upstream, currents, None, None, plan.jitter, None, *plan.statistics, False, *plan.dynamics
        )
        return gradient, None


class _BlockOptions(NamedTuple):
    eps: float
    training: bool
    steps: int
    pooled: bool


def _block_reference(ctx: Any, mean: Tensor, variance: Tensor) -> Callable:
    eps, training, steps, pooled = ctx.options
    kept_mean, kept_variance = (None, None) if training else (mean, variance)

    def rebuild(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        images = x.flatten(0, 1).movedim(-1, 1)
        currents = F.batch_norm(images, kept_mean, kept_variance, weight, bias, training, eps=eps)
        spikes = ctx.plan.reference(currents.unflatten(0, x.shape[:2]).expand(steps, -1, -1, -1, -1))
        if pooled:
            spikes = F.avg_pool2d(spikes.flatten(0, 1), 2).unflatten(0, spikes.shape[:2])
        return spikes.movedim(2, -1)

    return rebuild


class _NormalizeAndFire(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        scale: Tensor,
        shift: Tensor,
        options: _BlockOptions,
        plan: KernelPlan,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, mean, variance, scale, shift)
        ctx.options, ctx.plan = options, plan
        return _spikes(x, scale, shift, options.steps, options.pooled, plan)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        x, weight, bias, mean, variance, scale, shift = ctx.saved_tensors
        options, plan, unused = ctx.options, ctx.plan, (None,) * 6
        if torch.is_grad_enabled():
            rebuild = _block_reference(ctx, mean, variance)
            return *_differentiable_gradients(ctx, rebuild, (x, weight, bias), upstream), *unused
        centre = mean if options.training or any(ctx.needs_input_grad[1:3]) else None
        gradient, sums = ops.fire_backward(
            upstream, x, scale, shift, plan.jitter, centre, *plan.statistics, options.pooled, *plan.dynamics
        )
        if centre is None:
            return gradient, None, None, *unused
        if options.training:
            of_weight = ops.through_statistics(gradient, x, sums, mean, variance, scale, options.eps)
        else:
            of_weight = sums[1] * (1 / (variance + options.eps)).sqrt()
        return gradient, of_weight, sums[0], *unused
