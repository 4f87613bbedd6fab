"""What an attacker may do: move an input by at most ε in some norm, within the inputs' range."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spikeproof.attacks import shifts
from spikeproof.errors import InputError, unknown
from spikeproof.records.settings import parse_fraction

NORMS = ("linf", "l2", "l0")
THREATS = (*NORMS, "shift")
# What ε counts in the threats that change whole events.
COUNTED = {"l0": "changed entries", "shift": "the frames by which an event may move"}
MAX_CURVE_POINTS = 64
# Room for float32 rounding in x + δ, and far below one grey level.
ROUNDING = 1e-6
TINY = 1e-30
# Its square, summed over any input, still fits in float32.
HUGE = 1e12


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """[N] -> [N, 1, ...], to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def unit_peak(x: Tensor) -> Tensor:
    """Each sample over its largest magnitude, so that squaring it cannot underflow or overflow."""
    return x / per_sample(x.flatten(1).abs().amax(1), x).clamp_min(TINY)


@dataclass(frozen=True)
class Threat:
    """Tensors are [N, ...], and event frames have `high=inf`.

    Under l0, ε counts the entries that change. Under shift, tensors are [N, T, ...] and each event may move
    by up to ε frames. That is no norm, so `size` and `steepest` do not apply to it.
    """

    norm: str
    eps: float
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        if self.norm not in THREATS:
            raise unknown("norm", self.norm, THREATS)

    @property
    def reach(self) -> int:
        """Under shift, the whole frames by which an event may move."""
        return int(self.eps)

    def size(self, change: Tensor) -> Tensor:
        """The norm of each sample's change: [N]."""
        order = {"linf": math.inf, "l2": 2, "l0": 0}[self.norm]
        return torch.linalg.vector_norm(change.flatten(1), order, dim=1)

    def contains(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """[N]: whether each input is finite, in range and within budget, with whole counts of events."""
        entries = x_adv.isfinite() & (x_adv >= self.low) & (x_adv <= self.high)
        if self.norm == "shift":
            return entries.flatten(1).all(1) & shifts.is_retiming(x_adv, x, self.reach)
        if self.norm == "l0":
            return (entries & (x_adv == x_adv.round())).flatten(1).all(1) & (self.size(x_adv - x) <= self.eps)
        slack = ROUNDING * x.flatten(1).abs().amax(1).clamp_min(1) + 10 * ROUNDING * self.eps
        return entries.flatten(1).all(1) & (self.size(x_adv - x) <= self.eps + slack * (self.eps > 0))

    def project(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """The allowed input nearest to `x_adv`; under shift, in cumulative counts."""
        if self.norm == "shift":
            return shifts.as_retiming(x_adv, x, self.reach, self.high)
        if self.norm == "linf":
            return x_adv.clamp(x - self.eps, x + self.eps).clamp_(self.low, self.high)
        if self.norm == "l2":
            return (x + self._shrink(x_adv - x, x)).clamp_(self.low, self.high)
        change = (x_adv.round().clamp(self.low, self.high) - x).flatten(1)
        largest = change.abs().topk(min(int(self.eps), change.shape[1]), dim=1).indices
        return x + torch.zeros_like(change).scatter(1, largest, change.gather(1, largest)).view(x.shape)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that raises a loss most. Under l0 it moves one entry by one."""
        if self.norm == "linf":
            return gradient.sign()
        scaled = unit_peak(gradient)
        if self.norm == "l2":
            return scaled / per_sample(self.size(scaled), scaled).clamp_min(TINY)
        return scaled.trunc()

    def random_start(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return self.start(x, torch.rand(x.shape, generator=generator, device=x.device, dtype=x.dtype))

    def start(self, x: Tensor, uniform: Tensor) -> Tensor:
        """A random allowed input made from `uniform`: noise on [0, 1) in the shape of `x`."""
        if self.norm == "shift":
            return self.project(shifts.shifted_at_random(x, self.reach, uniform), x)
        centered = 2 * uniform - 1
        if self.norm == "linf":
            return self.project(x + self.eps * centered, x)
        if self.norm == "l2":
            return self.project(x + self.eps * self.steepest(centered.clamp_min(ROUNDING - 1).erfinv()), x)
        chosen = uniform.flatten(1).topk(min(int(self.eps), x[0].numel()), dim=1).indices
        flips = torch.zeros_like(x).flatten(1).scatter(1, chosen, 1).view(x.shape)
        return x + torch.where(x > self.low, -flips, flips)

    def _shrink(self, change: Tensor, x: Tensor) -> Tensor:
        """t·change with the largest t ≤ 1 that is within ε once clipped to the range.

        Each round hands the budget that clipping wastes to the entries that can still move.
        """
        room = torch.where(change > 0, self.high - x, x - self.low).flatten(1).square()
        wanted = change.flatten(1).square()
        t_squared = torch.zeros_like(wanted[:, :1])
        for _ in range(4):
            clipped = t_squared * wanted >= room
            left = self.eps**2 - torch.where(clipped, room, 0).sum(1, keepdim=True)
            free = torch.where(clipped, 0, wanted).sum(1, keepdim=True)
            t_squared = (left / free.clamp_min(TINY)).clamp(0, 1).maximum(t_squared)
        return change * per_sample(t_squared.sqrt(), change)


def parse_eps(eps: str | float | Sequence[str | float], norm: str = "linf", span: float = 1.0) -> list[float]:
    """Read 8/255, 0.031 or a list of them as distinct budgets, smallest first. `span` is the width of the range."""
    if isinstance(eps, str):
        eps = eps.strip("[] ").replace(",", " ").split()
    elif hasattr(eps, "tolist"):
        eps = eps.tolist()
    items = eps if isinstance(eps, Sequence) else [eps]
    if not 1 <= len(items) <= MAX_CURVE_POINTS:
        raise InputError(f"Found {len(items)} values of ε. Give 1 to {MAX_CURVE_POINTS}, as in 4/255,8/255.")
    return sorted({_budget(parse_fraction(item), norm, span) for item in items})


def _budget(eps: object, norm: str, span: float) -> float:
    if isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 <= eps < math.inf:
        raise InputError(f"ε is {eps!r}. It must be a finite number, zero or more, such as 8/255.")
    if norm in COUNTED and eps != int(eps):
        raise InputError(f"ε is {eps:g}. Under {norm} it counts {COUNTED[norm]}: give a whole number.")
    if norm == "linf" and eps > span == 1:
        raise InputError(f"ε is {eps:g}, but pixels lie in [0, 1]. Did you mean {eps:g}/255?")
    if norm == "linf" and eps > span:
        raise InputError(f"ε is {eps:g}, but the inputs' range is only {span:g} wide. Give ε in their units.")
    if eps > HUGE:
        raise InputError(f"ε is {eps:g}, and the limit is {HUGE:g}. Give it in the units of the input.")
    return float(eps)
