"""The operators on a CPU: describing tensors to the sweeps."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.nn.kernels import count_sweeps, sweeps
from spikeproof.nn.kernels.affine import scale_and_shift
from spikeproof.nn.kernels.compiling import launch
from spikeproof.nn.kernels.dynamics import named
from spikeproof.nn.kernels.lanes import WIDTH
from spikeproof.nn.kernels.layout import dense_steps, output_shape

CHUNK = 32768  # neuron steps: the least work that is worth handing to a thread
MOST_CHUNKS = 128
_JOB_TYPES = {torch.float32: sweeps.job_type(np.float32), torch.bfloat16: sweeps.job_type(np.uint16)}


def _launch(sweep: Callable, x: Tensor, channels: int, steps: int = 1, **fields: Any) -> np.ndarray:
    """Run `sweep` over x: [T, ...]. `fields` are those of `sweeps.job_type`; one left out is zero.

    Gives the per-channel sums [2, C] in float64, or [2, 0] without a `centre`.
    """
    size, summing = x.shape[1:].numel(), fields.get("centre") is not None
    windows = math.ceil(size / (4 * channels))
    if fields.get("pooled"):
        _, samples, height, width, _ = x.shape
        windows = samples * math.ceil(height / 2) * math.ceil(width / 2)
        fields |= {"height": height, "width": width}
    chunks = max(1, min(MOST_CHUNKS, windows, size * steps // CHUNK))
    sums = np.zeros((chunks, 2, channels * summing), np.float32)
    # All threads or one: OpenMP ends the spare threads of a smaller team, and must start them again.
    threads = torch.get_num_threads() if chunks > 1 else 1
    scratch = np.empty(threads * sweeps.scratch_size(steps, channels) + sweeps.PAGE, np.uint8)
    fields |= {
        "x": x,
        "x_stride": x.stride(0) if len(x) > 1 else 0,
        "coarse_jitter": _is_bfloat16(fields.get("jitter")),
        "coarse_means": _is_bfloat16(fields.get("means")),
        "steps": steps,
        "step_size": size,
        "channels": channels,
        "windows": windows,
        "chunks": chunks,
        "scratch": -(-scratch.ctypes.data // sweeps.PAGE) * sweeps.PAGE,
        "sums": sums.ctypes.data if summing else None,
    }
    job_type = count_sweeps.JOB_TYPE if "radius" in fields else _JOB_TYPES[x.dtype]
    launch(sweep, job_type, fields, threads)
    return sums.sum(0, dtype=np.float64)


def _is_bfloat16(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dtype == torch.bfloat16


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> dict[str, Any]:
    if scale is None or shift is None:
        scale, shift = x.new_ones(WIDTH), x.new_zeros(WIDTH)
    return {"channels": len(scale), "scale": scale.float().contiguous(), "shift": shift.float().contiguous()}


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
    _launch(
        sweeps.forward,
        dense_steps(x),
        steps=steps,
        pooled=pooled,
        out=out,
        out_stride=out[0].numel(),
        jitter=jitter,
        means=means,
        deviations=deviations,
        **_affine(x, scale, shift),
        **named(dynamics),
    )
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
    out, upstream = x.new_empty(x.shape), dense_steps(upstream.to(x.dtype))
    sums = _launch(
        sweeps.backward,
        dense_steps(x),
        steps=len(upstream),
        pooled=pooled,
        out=out,
        out_stride=out[0].numel() if len(x) == len(upstream) else 0,
        upstream=upstream,
        upstream_stride=upstream.stride(0),
        centre=None if centre is None else centre.float().contiguous(),
        jitter=jitter,
        means=means,
        deviations=deviations,
        **_affine(x, scale, shift),
        **named(dynamics),
    )
    return out, torch.from_numpy(sums).float()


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
    (mean, variance), count = _channel_moments(x), x.numel() // x.shape[-1]
    # Through .data: PyTorch's own batch norm does not count this as a change to a saved tensor either.
    running_mean.data.lerp_(mean, momentum)
    running_var.data.lerp_(variance * (count / (count - 1)), momentum)
    batches.add_(1)
    return mean, variance, *scale_and_shift(weight, bias, mean, variance, eps)


def through_statistics(
    gradient: Tensor, x: Tensor, sums: Tensor, mean: Tensor, variance: Tensor, scale: Tensor, eps: float
) -> Tensor:
    precision = 1 / (variance + eps)
    mean_sum, mean_product = sums / (x.numel() // x.shape[-1])
    slope = -scale * precision * mean_product
    add_affine(gradient, x, slope, -scale * mean_sum - slope * mean)
    return sums[1] * precision.sqrt()


def _channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    pixels = x.contiguous().view(-1, x.shape[-1])
    # Sums of squares about a rough mean lose no digits, however far from zero a channel lies.
    centre = pixels[:: len(pixels) // 16 | 1].float().mean(0)
    sums = _launch(sweeps.moments, pixels[None], len(centre), centre=centre)
    offset, square = torch.from_numpy(sums / len(pixels))
    return (centre + offset).float(), (square - offset**2).clamp(min=0).float()


def add_affine(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> None:
    _launch(sweeps.add_affine, x.contiguous()[None], out=out, **_affine(x, scale, shift))
