"""CTRW's random-weight layer (Ma, Dong and Xu, "Adversarial Robustness through Random Weight Sampling")."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.nn.kernels.layout import constant_in_time
from spikeproof.nn.random import RandomLayer

DEFAULT_FLOOR = 2 / 3
DEFAULT_CEILING = 2.0


class RandomWeight(RandomLayer):
    """h ⊙ W with W = μ + σ ⊙ δ and δ standard normal, in training and at inference alike.

    Takes [N, *shape] or [T, N, *shape]. Each sample gets a draw of its own, unless the batch has one
    `shared` draw; it lasts for all T steps, unless there is one `per_step`.

    `mean` (μ) and `deviation` (σ) are trained and start at 1. Call `project()` after each optimizer step, to
    keep every σ at or above `floor` and the average σ at or below `ceiling`.
    """

    floor: Tensor
    ceiling: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        *,
        floor: float = DEFAULT_FLOOR,
        ceiling: float = DEFAULT_CEILING,
        per_step: bool = False,
        shared: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(seed)
        if not isinstance(shape, Sequence) or not shape or min(shape) < 1:
            raise InputError(f"Expected the shape of one sample, such as (3, 32, 32), found {shape!r}.")
        self.per_step, self.shared = per_step, shared
        self.mean = nn.Parameter(torch.ones(tuple(shape)))
        self.deviation = nn.Parameter(torch.ones(tuple(shape)))
        self.register_buffer("floor", torch.zeros(()))
        self.register_buffer("ceiling", torch.zeros(()))
        self.set_bounds(floor, ceiling)

    def forward(self, h: Tensor) -> Tensor:
        *steps, batch = self._leading_axes(h)
        weight = self.sample(*(steps if self.per_step else []), 1 if self.shared else batch)
        weight = weight.to(h.dtype) if h.is_floating_point() else weight
        if steps and not self.per_step and constant_in_time(h):
            return (h[0] * weight).expand_as(h)
        return h * weight

    def sample(self, *count: int) -> Tensor:
        """The stream's next weights W, as [*count, *shape]."""
        return self.mean.addcmul(self.deviation, self.normal((*count, *self.mean.shape), like=self.mean))

    def set_bounds(self, floor: float, ceiling: float) -> None:
        """Put new bounds in force, and σ within them."""
        if not 0 <= floor <= ceiling < math.inf:
            raise InputError(
                f"The floor on σ is {floor:.4g} and the ceiling on its average is {ceiling:.4g}. "
                "Give finite bounds with 0 ≤ floor ≤ ceiling."
            )
        self.floor.fill_(floor)
        self.ceiling.fill_(ceiling)
        self.project()

    @torch.no_grad()
    def project(self) -> None:
        """Move σ to the nearest point within both bounds, without waiting for the device.

        That point is max(σ − τ, floor) for the least τ ≥ 0 that fits under the ceiling. The k largest
        entries alone call for τ ≥ (their excess over the floor − the room above it) / k.
        """
        excess = (self.deviation.float() - self.floor).flatten().sort(descending=True).values
        room = (self.ceiling.float() - self.floor) * len(excess)
        counts = torch.arange(1, len(excess) + 1, device=excess.device)
        shift = ((excess.cumsum(0) - room) / counts).amax().clamp_min(0)
        self.deviation.sub_(shift).clamp_(min=self.floor)

    @torch.no_grad()
    def expected_cosine(self) -> float:
        """Σμ² / (Σμ² + Σσ²): where the cosine of two draws of W settles as the layer grows."""
        signal = self.mean.float().square().sum()
        return float(signal / (signal + self.deviation.float().square().sum()))

    def extra_repr(self) -> str:
        return f"{tuple(self.mean.shape)}, per_step={self.per_step}, shared={self.shared}"

    def _leading_axes(self, h: Tensor) -> tuple[int, ...]:
        leading = h.ndim - self.mean.ndim
        if leading not in (1, 2) or h.shape[leading:] != self.mean.shape:
            sample = ", ".join(map(str, self.mean.shape))
            raise InputError(
                f"This random weight takes [N, {sample}] or [T, N, {sample}], and got {list(h.shape)}. "
                "It has one μ and σ per element, so resize the inputs to match."
            )
        return tuple(h.shape[:leading])
