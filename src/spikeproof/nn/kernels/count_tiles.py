"""The Triton kernels for bounds on firing rates. They do what `count_sweeps.ON_RATES` does, for one spike a step."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, CHANNELS = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def _tile(x, radius, scale, shift, rows, channels):
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    at, inside = row * channels + channel, (row < rows) & (channel < channels)
    centre, width = tl.load(x + at, inside, other=0.0), tl.load(radius + at, inside, other=0.0)
    factor = tl.load(scale + channel, channel < channels, other=0.0)
    middle = tl.fma(centre, factor, tl.load(shift + channel, channel < channels, other=0.0))
    reach = width * tl.abs(factor)
    return at, inside, channel, centre, width, factor, middle - reach, middle + reach


@triton.jit(do_not_specialize=["rows", "levels"])
def forward(x, radius, scale, shift, rows, channels, edges, levels, out, out_radius):
    at, inside, _, _, _, _, low, high = _tile(x, radius, scale, shift, rows, channels)
    fewest, most = tl.zeros(low.shape, tl.float32), tl.zeros(low.shape, tl.float32)
    level = 0
    while level < levels:
        edge = tl.load(edges + level)
        fewest += (low >= edge).to(tl.float32)
        most += (high >= edge).to(tl.float32)
        level += 1
    tl.store(out + at, (most + fewest) * (0.5 / levels), inside)
    tl.store(out_radius + at, (most - fewest) * (0.5 / levels), inside)


@triton.jit(do_not_specialize=["rows"])
def backward(
    x, radius, scale, shift, rows, channels, below, above, upstream, upstream_radius, out, out_radius, sums
):
    at, inside, channel, centre, width, factor, low, high = _tile(x, radius, scale, shift, rows, channels)
    of_centre = tl.load(upstream + at, inside, other=0.0)
    of_radius = tl.load(upstream_radius + at, inside, other=0.0)
    of_low = tl.where((low > -below) & (low < 1), 0.5 * (of_centre - of_radius), 0.0)
    of_high = tl.where((high > 0) & (high < 1 + above), 0.5 * (of_centre + of_radius), 0.0)
    of_centre, of_radius = of_high + of_low, of_high - of_low
    tl.store(out + at, factor * of_centre, inside)
    tl.store(out_radius + at, tl.abs(factor) * of_radius, inside)
    sign = (factor > 0).to(tl.float32) - (factor < 0).to(tl.float32)
    of_scale = of_centre * centre + sign * of_radius * width
    sums += 2 * tl.program_id(0).to(tl.int64) * channels + channel
    tl.store(sums, tl.sum(of_centre, 0, keep_dims=True), channel < channels)
    tl.store(sums + channels, tl.sum(of_scale, 0, keep_dims=True), channel < channels)


@lru_cache(64)
def _on_device(edges: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, since a CUDA graph cannot copy from the host."""
    return torch.tensor(edges, device=device)


def launch(is_backward: bool, x: Tensor, fields: dict[str, Any]) -> Tensor:
    """Run a kernel over x [..., C]. The backward one gives the gradients of shift and scale, [2, C]."""
    rows, channels = x.shape[:-1].numel(), x.shape[-1]
    grid = math.ceil(rows / ROWS.value), math.ceil(channels / CHANNELS.value)
    edges, sums = _on_device(tuple(fields["edges"].tolist()), x.device), x.new_empty(grid[0], 2, channels)
    fields = fields | {"x": x, "rows": rows, "channels": channels, "sums": sums}
    fields |= {"edges": edges, "levels": len(edges)}
    kernel: Any = backward if is_backward else forward
    with torch.cuda.device_of(x):
        kernel[grid](*(fields[name] for name in kernel.arg_names))
    return sums.sum(0) if is_backward else sums
