"""What an attacker may do: move an input by at most ε in some norm, within the inputs' range."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from spikeproof.attacks import shifts
from spikeproof.errors import InputError, unknown
from spikeproof.records.input import NEXT_CHANNEL, InputSpec, Range
from spikeproof.records.settings import parse_fraction

NORMS = ("linf", "l2", "l0")
THREATS = (*NORMS, "shift")
# What ε counts in the threats that change whole events.
COUNTED = {"l0": "changed entries", "shift": "the frames by which an event may move"}
MAX_CURVE_POINTS = 64
# Room for float32 rounding in x + δ, and far below one grey level.
FLOAT_SLACK = 1e-6
TINY = 1e-30
# Its square, summed over any input, still fits in float32.
HUGE = 1e12
DEFAULT_EPS = 8 / 255

Budget = float | str | Sequence[float | str]  # A sequence has one for each channel, as text does with colons.
Eps = float | str | Sequence[Budget] | Tensor  # One budget, or those of a curve.


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """[N] -> [N, 1, ...], to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def unit_peak(x: Tensor) -> Tensor:
    """Each sample over its largest magnitude, so that squaring it cannot underflow or overflow."""
    return x / per_sample(x.flatten(1).abs().amax(1), x).clamp_min(TINY)


@dataclass(frozen=True)
class Channels:
    """What differs from channel to channel. An empty tuple means that nothing does."""

    axes_after: int  # How many axes follow the channels'.
    shares: tuple[float, ...] = ()  # Of the threat's ε, which is the largest channel's.
    ranges: tuple[Range, ...] = ()


@lru_cache(64)
def _along_channels(
    values: tuple[float, ...], axes_after: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Kept, since a CUDA graph cannot copy from the host."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype).to(device).view(-1, *[1] * axes_after)


@dataclass(frozen=True)
class Threat:
    """Tensors are [N, ...], and event frames have `high=inf`.

    Under l0, ε counts the entries that change. Under shift, tensors are [N, T, ...] and each event may move
    by up to ε frames. That is no norm, so `size` and `steepest` do not apply to it.

    With `channels`, `eps`, `low` and `high` hold those of every channel, and `shares` and `limits` give each its own.
    """

    norm: str
    eps: float
    low: float = 0.0
    high: float = 1.0
    channels: Channels | None = None

    def __post_init__(self) -> None:
        if self.norm not in THREATS:
            raise unknown("norm", self.norm, THREATS)

    @property
    def reach(self) -> int:
        """Under shift, the whole frames by which an event may move."""
        return int(self.eps)

    @property
    def channel_eps(self) -> list[float] | None:
        shares = self.channels.shares if self.channels else ()
        return [float(f"{self.eps * share:.12g}") for share in shares] or None

    def shares(self, like: Tensor) -> Tensor | float:
        """Each entry's share of ε, to broadcast against `like`."""
        if not (self.channels and self.channels.shares and self.norm == "linf"):
            return 1.0
        return _along_channels(self.channels.shares, self.channels.axes_after, like.device, like.dtype)

    def limits(self, like: Tensor) -> tuple[Any, Any]:
        """Each entry's lowest and highest value: two numbers, or two tensors to broadcast against `like`."""
        if not (self.channels and self.channels.ranges):
            return self.low, self.high
        low, high = zip(*self.channels.ranges, strict=True)
        place = self.channels.axes_after, like.device, like.dtype
        return _along_channels(low, *place), _along_channels(high, *place)

    def whole_range(self) -> "Threat":
        """Any input within the range."""
        return Threat(
            "linf", math.inf, self.low, self.high, self.channels and replace(self.channels, shares=())
        )

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(*self.limits(x))

    def size(self, change: Tensor) -> Tensor:
        """The norm of each sample's change: [N]."""
        order = {"linf": math.inf, "l2": 2, "l0": 0}[self.norm]
        if isinstance(shares := self.shares(change), Tensor):
            change = change / shares.clamp_min(TINY)
        return torch.linalg.vector_norm(change.flatten(1), order, dim=1)

    def contains(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """[N]: whether each input is finite, in range and within budget, with whole counts of events."""
        low, high = self.limits(x_adv)
        entries = x_adv.isfinite() & (x_adv >= low) & (x_adv <= high)
        if self.norm == "shift":
            return entries.flatten(1).all(1) & shifts.is_retiming(x_adv, x, self.reach)
        if self.norm == "l0":
            return (entries & (x_adv == x_adv.round())).flatten(1).all(1) & (self.size(x_adv - x) <= self.eps)
        if self.norm == "linf":
            within = (x_adv - x).abs() <= self.eps * self.shares(x) + self.slack(x)
            return (entries & within).flatten(1).all(1)
        return entries.flatten(1).all(1) & (self.size(x_adv - x) <= self.eps + self.slack(x).flatten())

    def slack(self, x: Tensor) -> Tensor:
        """By how much the rounding of x + δ may take an input past ε, to broadcast against `x`."""
        reach = self.eps * self.shares(x)
        # Channels with an ε of their own may differ in scale by orders of magnitude.
        peak = (
            x.abs() if isinstance(reach, Tensor) else per_sample(x.flatten(1).abs().amax(1).clamp_min(1), x)
        )
        return FLOAT_SLACK * (peak + 10 * reach) * (reach > 0)

    def project(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """The allowed input nearest to `x_adv`; under shift, in cumulative counts."""
        if self.norm == "shift":
            return shifts.as_retiming(x_adv, x, self.reach, self.limits(x)[1])
        if self.norm == "linf":
            reach = self.eps * self.shares(x)
            return x_adv.clamp(x - reach, x + reach).clamp_(*self.limits(x))
        if self.norm == "l2":
            return (x + self._shrink(x_adv - x, x)).clamp_(*self.limits(x))
        change = (self.clip(x_adv.round()) - x).flatten(1)
        largest = change.abs().topk(min(int(self.eps), change.shape[1]), dim=1).indices
        return x + torch.zeros_like(change).scatter(1, largest, change.gather(1, largest)).view(x.shape)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that raises a loss most. Under l0 it moves one entry by one."""
        if self.norm == "linf":
            shares = self.shares(gradient)
            return gradient.sign() * shares if isinstance(shares, Tensor) else gradient.sign()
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
            return self.project(x + self.eps * self.shares(x) * centered, x)
        if self.norm == "l2":
            return self.project(x + self.eps * self.steepest(centered.clamp_min(FLOAT_SLACK - 1).erfinv()), x)
        chosen = uniform.flatten(1).topk(min(int(self.eps), x[0].numel()), dim=1).indices
        flips = torch.zeros_like(x).flatten(1).scatter(1, chosen, 1).view(x.shape)
        return x + torch.where(x > self.limits(x)[0], -flips, flips)

    def _shrink(self, change: Tensor, x: Tensor) -> Tensor:
        """t·change with the largest t ≤ 1 that is within ε once clipped to the range.

        Each round hands the budget that clipping wastes to the entries that can still move.
        """
        low, high = self.limits(x)
        room = torch.where(change > 0, high - x, x - low).flatten(1).square()
        wanted = change.flatten(1).square()
        t_squared = torch.zeros_like(wanted[:, :1])
        for _ in range(4):
            clipped = t_squared * wanted >= room
            left = self.eps**2 - torch.where(clipped, room, 0).sum(1, keepdim=True)
            free = torch.where(clipped, 0, wanted).sum(1, keepdim=True)
            t_squared = (left / free.clamp_min(TINY)).clamp(0, 1).maximum(t_squared)
        return change * per_sample(t_squared.sqrt(), change)


def threats_for(spec: InputSpec, norm: str, eps: Eps | None) -> list[Threat]:
    """The threat of each ε on such inputs, smallest first. Without `eps`, pixels have a default under linf."""
    if norm not in THREATS:
        raise unknown("norm", norm, THREATS)
    low, high = spec.range
    if norm == "shift" and not (spec.timed and spec.units == "events" and low == 0):
        raise InputError(
            "shift moves events in time, so it needs event frames [N, T, C, H, W] or spike trains [N, T, F], "
            f"with counts from 0. These samples have shape {list(spec.shape)} and the range {low:g} to {high:g}. "
            "If one of their axes is time, name it with --axes, as in FT or CHWT."
        )
    if norm == "shift" and spec.binning and spec.binning.by == "count":
        raise InputError(
            "shift stands for a jitter in time, but these frames hold equally many events, however long that takes. "
            "Bin the recordings with dataset.binning=time (in Python, load_data takes binning), and use a model "
            "that was trained on such frames."
        )
    if norm == "shift" and spec.binning and spec.binning.binary:
        raise InputError(
            "shift stands for a jitter in time, but these frames only mark where events fell. A jitter can split or "
            "merge such marks, and shift only moves them. Leave dataset.binary out, and use a model that was "
            "trained on counts."
        )
    budgets = _listed(default_eps(spec, norm) if eps is None else eps)
    shares = _shares(budgets, spec, norm)
    differ = shares or spec.channel_ranges
    channels = (
        Channels(len(spec.shape) - 1 - spec.channel_axis, shares, spec.channel_ranges) if differ else None
    )
    threat = Threat(norm, 0.0, low, high, channels)
    largest = [max(_budget(each, norm, math.inf) for each in budget) for budget in budgets]
    return [replace(threat, eps=budget) for budget in parse_eps(largest, norm, high - low)]


def default_eps(spec: InputSpec, norm: str, usual: float = DEFAULT_EPS) -> float:
    """`usual`, where it means something. It would be a fraction of an event, and nothing at all under l2."""
    if norm in COUNTED:
        raise InputError(
            f"Under {norm}, ε counts {COUNTED[norm]}. Give it, as in --eps {200 if norm == 'l0' else 1}."
        )
    if norm != "linf":
        raise InputError(f"The default ε is meant for linf. Under {norm} give eps, as in --eps 0.5.")
    if spec.units == "events":
        raise InputError(
            "The default ε is meant for pixels, and these inputs count events. Give the threat: --norm shift --eps 1 "
            "for a jitter of one frame, or --eps in events for each entry."
        )
    if spec.range != (0, 1) or spec.channel_ranges:
        raise InputError(
            "The default ε is meant for pixels. With a range, give --eps in the inputs' own units."
        )
    return usual


def parse_eps(eps: Eps, norm: str = "linf", span: float = 1.0) -> list[float]:
    """Read 8/255, 0.031 or a list of them as distinct budgets, smallest first. `span` is the width of the range."""
    budgets = _listed(eps)
    if any(len(budget) > 1 for budget in budgets):
        raise InputError(f"ε is {eps!r}, which has a value for each channel. Give one for all of them here.")
    return sorted({_budget(budget[0], norm, span) for budget in budgets})


def _listed(eps: Any) -> list[list[Any]]:
    """For each point of the curve, its one value or those of its channels."""

    def items(value: Any, separator: str) -> list[Any]:
        if isinstance(value, str):
            return value.strip("[] ").replace(separator, " ").split()
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(value) if isinstance(value, Sequence) else [value]

    if not 1 <= len(points := items(eps, ",")) <= MAX_CURVE_POINTS:
        raise InputError(f"Found {len(points)} values of ε. Give 1 to {MAX_CURVE_POINTS}, as in 4/255,8/255.")
    return [[parse_fraction(each) for each in items(point, NEXT_CHANNEL) or [point]] for point in points]


def _shares(budgets: list[list[Any]], spec: InputSpec, norm: str) -> tuple[float, ...]:
    """Each channel's share of the largest ε, or nothing if all are alike."""
    count, found = spec.shape[spec.channel_axis], []
    for budget in budgets:
        if len(budget) not in (1, count):
            raise InputError(
                f"ε has {len(budget)} values, and the samples {list(spec.shape)} with the axes {spec.axes} have "
                f"{count} channels. Give one value or one for each, or say where the channels are with --axes."
            )
        values = [_budget(each, norm, math.inf) for each in budget]
        if largest := max(values):
            found.append(tuple(value / largest for value in values) * (count // len(values)))
    if any(not all(map(math.isclose, shares, found[0])) for shares in found):
        raise InputError("The values of ε on a curve must keep one proportion between the channels.")
    if not found or min(found[0]) == 1:
        return ()
    if norm != "linf":
        raise InputError(f"Under {norm} a whole sample has one ε. Only under linf may it differ by channel.")
    return found[0]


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
