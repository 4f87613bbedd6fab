"""The operators on a GPU: describing tensors to the Triton kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from spikeproof.nn.kernels import tiles
from spikeproof.nn.kernels.dynamics import named
from spikeproof.nn.kernels.layout import dense_steps, output_shape

# Fusing the leak's product into the sum would round the membrane otherwise than the reference does.
OPTIONS = {"enable_fp_fusion": False}


def _tiles_down(x: Tensor, channels: int, pooled: bool) -> int:
    """How many tiles cover a step of x: [T, ...], for each tile across the channels."""
    if pooled:
        _, samples, height, width, _ = x.shape
        return math.ceil(4 * samples * math.ceil(height / 2) * math.ceil(width / 2) / tiles.PIXELS.value)
    return math.ceil(x.shape[1:].numel() / (channels * tiles.PIXELS.value))


def _launch(
    kernel: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None, pooled: bool, **fields: Any
) -> None:
    """Run `kernel` over x: [T, ...], with those of `fields` that it takes."""
    x, channels = dense_steps(x), tiles.CHANNELS.value if scale is None else len(scale)
    height, width = x.shape[2:4] if pooled else (0, 0)
    fields |= {
        "x": x,
        "scale": None if scale is None else scale.contiguous(),
        "shift": None if shift is None else shift.contiguous(),
        "size": x.shape[1:].numel(),
        "channels": channels,
        "height": height,
        "width": width,
        "x_stride": x.stride(0) if len(x) > 1 else 0,
        "WINDOW": 4 if pooled else 1,
    }
    arguments = (
        int(value) if isinstance(value := fields[name], bool) else value for name in kernel.arg_names
    )
    programs = _tiles_down(x, channels, pooled) * math.ceil(channels / tiles.CHANNELS.value)
    with torch.cuda.device_of(x):
        kernel[(programs,)](*arguments, **OPTIONS)


def fire(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    jitter: Tensor | None,
    means: Tensor | None,
    deviations: Tensor | None,
    steps: int,
    pooled: bool,
    *dynamics: Any,
) -> Tensor:
    out = x.new_empty(output_shape(x, steps, pooled))
    fields = {"out": out, "out_stride": out.shape[1:].numel(), "means": means, "deviations": deviations}
    fields |= named(dynamics)
    _launch(tiles.forward, x, scale, shift, pooled, steps=steps, jitter=jitter, **fields)
    return out


def fire_backward(
    upstream: Tensor,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    jitter: Tensor | None,
    centre: Tensor | None,
    means: Tensor | None,
    deviations: Tensor | None,
    pooled: bool,
    *dynamics: Any,
) -> tuple[Tensor, Tensor]:
    out, upstream = x.new_empty(x.shape), dense_steps(upstream)
    membranes = sums = None
    if len(x) > 1:
        membranes = out if x.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if centre is not None:
        sums = x.new_empty(_tiles_down(x, len(centre), pooled), 2, len(centre), dtype=torch.float32)
    _launch(
        tiles.backward,
        x,
        scale,
        shift,
        pooled,
        steps=len(upstream),
        centre=None if centre is None else centre.contiguous(),
        upstream=upstream,
        upstream_stride=upstream.stride(0),
        membranes=membranes,
        out=out,
        sums=sums,
        jitter=jitter,
        means=means,
        deviations=deviations,
        **named(dynamics),
    )
    return out, x.new_empty(2, 0, dtype=torch.float32) if sums is None else sums.sum(0)


def batch_statistics(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    mean, variance = torch.batch_norm_update_stats(
        x.reshape(-1, x.shape[-1]), running_mean, running_var, momentum
    )
    scale, shift = torch.empty_like(mean), torch.empty_like(mean)
    fields = {"weight": weight.contiguous(), "bias": bias.contiguous(), "batches": batches, "eps": eps}
    _launch(tiles.scale_and_shift, mean[None], scale, shift, False, variance=variance, **fields)
    return mean, variance, scale, shift


def through_statistics(
    gradient: Tensor, x: Tensor, sums: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, eps: float
) -> Tensor:
    of_weight = torch.empty_like(scale)
    fields = {"sums": sums, "mean": mean, "variance": variance, "eps": eps, "share": x.shape[-1] / x.numel()}
    _launch(
        tiles.through_statistics, x[None], scale, None, False, out=gradient, of_weight=of_weight, **fields
    )
    return of_weight
