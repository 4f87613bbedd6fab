"""Ordinary layers applied to a sequence [T, N, ...], and the block that most networks are made of."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from spikeproof.nn.backend import kernel_takes
from spikeproof.nn.faster import faster_call, with_more_channels
from spikeproof.nn.kernels.fused import normalize_and_fire, ramp_plan
from spikeproof.nn.kernels.layout import channels_last, constant_in_time
from spikeproof.nn.modes import unobserved
from spikeproof.nn.neuron import LIF, inherits


def over_time(module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a layer without memory to x: [T, N, ...], with time folded into the batch.

    A sequence that is constant in time is computed once, and stays constant. Its first step then gets the
    gradient of all steps, which is the same to the tensor that it was expanded from.
    """
    if constant_in_time(x):
        once = _apply(module, x[0])
        return once.expand(x.shape[0], *once.shape)
    return _apply(module, x.flatten(0, 1)).unflatten(0, x.shape[:2])


def _apply(module: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    fast = faster_call(module, x)
    return module(x) if fast is None else fast


class ConvBlock(nn.Module):
    """Convolution, normalization, activation and pooling: [T, N, C, H, W] in and out.

    The activation sees the whole sequence; the other three see time folded into the batch.
    `BatchNorm2d`, `LIF` or a ReLU, and `AvgPool2d(2)` run as one kernel, as far as none has hooks or code of its own.
    The result lies channels-last in memory.
    """

    # For a ReLU on still images. It is given the block, the activation's input [N, C, H, W] before its last factor,
    # and that factor by channel. What it returns is added to that input.
    push: Callable[[nn.Module, Tensor, Tensor | None], Tensor | None] | None = None

    def __init__(
        self, conv: nn.Module, norm: nn.Module, activation: nn.Module, pool: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.conv, self.norm, self.activation, self.pool = conv, norm, activation, pool

    def forward(self, x: Tensor) -> Tensor:
        steps = x.shape[0]
        images = self._convolve(x[0] if constant_in_time(x) else x.flatten(0, 1))
        distinct = (1 if constant_in_time(x) else steps, x.shape[1])
        norm, neuron, pooled = self.norm, self.activation, False
        if isinstance(norm, nn.BatchNorm2d) and _kernel_expresses(neuron) and _fuses(images, norm):
            pixels = images.unflatten(0, distinct).movedim(2, -1)
            pooled = _halves(self.pool) and min(images.shape[2:]) > 1
            if isinstance(neuron, LIF):
                pooled = pooled and inherits(neuron, LIF, "emit")
                like, jitter = pixels.expand(steps, -1, -1, -1, -1), neuron.jitter(images[: x.shape[1]])
                plan = neuron.plan(like, pixels, norm.weight, norm.bias, jitter=jitter)
                x = neuron.emit(normalize_and_fire(pixels, norm, steps, pooled, plan).movedim(-1, 2))
            else:
                push = self.push(self, images, norm.weight.detach()[:, None, None]) if self.push else None
                plan = ramp_plan(getattr(neuron, "max_val", torch.finfo().max), neuron, push)
                x = normalize_and_fire(pixels, norm, steps, pooled, plan).movedim(-1, 2)
        else:
            images = norm(images)
            if self.push and (push := self.push(self, images, None)) is not None:
                images = images + push
            x = neuron(images.unflatten(0, distinct).expand(steps, -1, -1, -1, -1))
        return x if pooled or self.pool is None else over_time(self.pool, x)

    def _convolve(self, images: Tensor) -> Tensor:
        conv, images = self.conv, channels_last(images)
        if type(conv) is not nn.Conv2d or not unobserved(conv):
            return conv(images)
        if (fast := faster_call(conv, images)) is not None:
            return fast
        # PyTorch gives a lone image to another algorithm, whose rounding would flip some of its spikes.
        if images.shape[0] == 1 and images.device.type == "cpu" and isinstance(self.activation, LIF):
            return conv(channels_last(images.expand(2, -1, -1, -1)))[:1]
        if images.is_cuda and conv.training and conv.groups == 1:
            images, weight = with_more_channels(images, conv.weight)
            return conv._conv_forward(channels_last(images), weight, conv.bias)
        return conv(images)


def _kernel_expresses(activation: nn.Module) -> bool:
    if isinstance(activation, LIF):
        plain = inherits(activation, LIF, "forward", "drive", "fire")
        return plain and activation.fusable and not activation.gradient.rate_based and unobserved(activation)
    if isinstance(activation, nn.Hardtanh):
        return (
            activation.min_val == 0
            and inherits(activation, nn.Hardtanh, "forward")
            and unobserved(activation)
        )
    return inherits(activation, nn.ReLU, "forward") and unobserved(activation)


def _fuses(images: Tensor, norm: nn.BatchNorm2d) -> bool:
    # A parametrized weight is computed anew, and perhaps drawn anew, each time that it is read.
    if is_parametrized(norm):
        return False
    tensors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    return (
        kernel_takes(images)
        and inherits(norm, nn.BatchNorm2d, "forward")
        and norm.track_running_stats
        and norm.momentum is not None
        and all(t is not None and t.dtype == torch.float32 and t.shape == images.shape[1:2] for t in tensors)
        and images.numel() > images.shape[1] * norm.training
        and unobserved(norm)
    )


def _halves(pool: nn.Module | None) -> bool:
    """Whether `pool` is the plain mean of 2×2 windows."""
    return (
        isinstance(pool, nn.AvgPool2d)
        and inherits(pool, nn.AvgPool2d, "forward")
        and pool.kernel_size in (2, (2, 2))
        and pool.stride in (2, (2, 2))
        and pool.padding in (0, (0, 0))
        and not pool.ceil_mode
        and pool.divisor_override is None
        and unobserved(pool)
    )
