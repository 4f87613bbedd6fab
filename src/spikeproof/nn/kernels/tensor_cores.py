"""An attack's convolutions on a GPU's matrix units, which take no float32.

Forward, each factor is split into the part that TF32 holds and the rest. Three products of those parts come
within about 0.001% of float32's. Backward, the factors are bfloat16.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from spikeproof.nn.kernels.layout import channels_last

TF32_BITS = -1 << 13
FEWEST_CHANNELS = 16  # With fewer, moving the parts takes longer than the product.


@lru_cache
def serves(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and bool(torch.version.cuda)
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def convolve(x: Tensor, layer: nn.Conv2d) -> Tensor | None:
    """`layer(x)` with a gradient for x alone, or None if this form does not apply."""
    fixed = not any(parameter.requires_grad for parameter in layer.parameters())
    plain = layer.groups == 1 and not isinstance(layer.padding, str) and not torch.is_autocast_enabled("cuda")
    if not (fixed and plain and x.ndim == 4 and x.dtype == layer.weight.dtype == torch.float32):
        return None
    out = _Convolve.apply(x, layer.weight, layer.stride, layer.padding, layer.dilation)
    return out if layer.bias is None else out + layer.bias[:, None, None]


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    high = (x.view(torch.int32) & TF32_BITS).view(torch.float32)
    return high, x - high


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Tensor:
        ctx.weight, ctx.shape, ctx.geometry = weight, x.shape, (stride, padding, dilation)
        if x.shape[1] < FEWEST_CHANNELS:
            return nn.functional.conv2d(x, weight, None, *ctx.geometry)
        (x_high, x_low), (high, low) = _parts(channels_last(x)), _parts(channels_last(weight))
        # The small terms come first, since the units cut off what they add to a larger sum.
        x, weight = torch.cat([x_low, x_high, x_high], 1), torch.cat([high, low, high], 1)
        # This call takes its own leave to use TF32, which the audit has withdrawn from all others.
        return torch.cudnn_convolution(x, weight, padding, stride, dilation, 1, False, True, True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple:
        weight, upstream = channels_last(ctx.weight.bfloat16()), channels_last(upstream.bfloat16())
        return conv2d_input(ctx.shape, weight, upstream, *ctx.geometry).float(), None, None, None, None
