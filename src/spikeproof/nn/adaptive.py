"""The statistics behind the two adaptive surrogates, ASSG and PDSG."""

import math

import torch
from torch import Tensor

# ASSG's constants (Wang et al., arXiv 2512.22522), shared with the fused kernels.
UPDATE_RATE = 0.1
DEVIATIONS = 1.5
FLOOR = 1e-4


def assg_scale(share: float) -> float:
    """ω = (2/π)·tan(πA/2): the arctan surrogate of sharpness ω/d has the share A of its area within ±d."""
    return 2 / math.pi * math.tan(math.pi * share / 2)


def sharpened_share(share: float, factor: float) -> float:
    """The share A whose ω is `factor` times that of `share`."""
    return min(math.atan(factor * math.tan(math.pi / 2 * share)) * 2 / math.pi, 0.999)


class DistanceStatistics:
    """ASSG: the running mean M and deviation D of |membrane − threshold|, per sample, neuron and step."""

    def __init__(self, like: Tensor, sample_axis: int, coarse: bool = False) -> None:
        """`coarse` keeps them in bfloat16, since their way through memory is most of what ASSG costs."""
        self.sample_axis = sample_axis
        dtype = torch.bfloat16 if coarse else torch.promote_types(like.dtype, torch.float32)
        self.mean = like.new_ones(like.shape, dtype=dtype)
        self.deviation = torch.zeros_like(self.mean)

    def update(self, distance: Tensor) -> None:
        size = distance.abs().to(self.mean.dtype)
        self.mean.lerp_(size, UPDATE_RATE)
        self.deviation.lerp_((size - self.mean).abs(), UPDATE_RATE)

    def sharpness(self, share: float) -> Tensor:
        return assg_scale(share) / (self.mean + DEVIATIONS * self.deviation + FLOOR)

    def keep(self, rows: Tensor) -> None:
        axis, indices = self.sample_axis, self._indices(rows)
        if len(indices) != self.mean.shape[axis]:
            self.mean, self.deviation = (t.index_select(axis, indices) for t in (self.mean, self.deviation))
            return
        # A refilled batch keeps most samples in their places, and copying all would cost a third of a step.
        moved = self._indices(indices != torch.arange(len(indices), device=indices.device))
        for tensor in (self.mean, self.deviation):
            tensor.index_copy_(axis, moved, tensor.index_select(axis, indices[moved]))

    def restart(self, rows: Tensor) -> None:
        indices = self._indices(rows)
        self.mean.index_fill_(self.sample_axis, indices, 1)
        self.deviation.index_fill_(self.sample_axis, indices, 0)

    def _indices(self, rows: Tensor) -> Tensor:
        rows = torch.as_tensor(rows, device=self.mean.device)
        return rows.nonzero().flatten() if rows.dtype == torch.bool else rows.long()


class MembraneSpread:
    """PDSG: each channel's standard deviation of the membrane over batch, space and the steps so far."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.squares = torch.zeros(0)

    def after(self, distance: Tensor, sample_axis: int) -> Tensor:
        """Take in one step [N, C, ...] or several [T, N, C, ...]; give σ in a shape that broadcasts.

        A step of three axes is taken for [N, tokens, C], as in the authors' code.
        """
        if sample_axis > 0:
            return torch.stack([self.after(step, sample_axis - 1) for step in distance])
        channel = 2 if distance.ndim == 3 else 1
        axes = [axis for axis in range(distance.ndim) if axis != channel]
        variance, mean = torch.var_mean(distance.float(), axes, correction=0, keepdim=True)
        count = distance.numel() // mean.numel()
        if self.mean.shape != mean.shape:
            self.count, self.mean, self.squares = 0, torch.zeros_like(mean), torch.zeros_like(mean)
        # Chan's rule for merging two groups' sums of squares.
        gap, weight = mean - self.mean, count / (self.count + count)
        self.squares = self.squares + count * variance + gap**2 * self.count * weight
        self.mean, self.count = self.mean + gap * weight, self.count + count
        spread = (self.squares / max(self.count - 1, 1)).sqrt()
        return torch.where(spread > 0, spread, 1.0)
