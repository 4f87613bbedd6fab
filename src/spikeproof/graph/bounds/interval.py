"""Bounds on a sequence: on each of its steps, on its running sum, or on both."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

ANY = (-math.inf, math.inf)


@dataclass(frozen=True)
class Interval:
    """Every value lies within centre ± radius. Both are [T, N, ...], and T is 1 for a constant.

    If `cumulative`, the values meant are the sums up to each step, and `singles` may bound the single steps
    more tightly than those sums do. `span` holds each single step in any case.
    """

    centre: Tensor
    radius: Tensor
    cumulative: bool = False
    span: tuple[float, float] = ANY
    singles: "Interval | None" = None

    @staticmethod
    def between(
        lower: Tensor, upper: Tensor, cumulative: bool = False, span: tuple[float, float] = ANY
    ) -> "Interval":
        return Interval((lower + upper) / 2, (upper - lower) / 2, cumulative, span)

    @property
    def lower(self) -> Tensor:
        return self.centre - self.radius

    @property
    def upper(self) -> Tensor:
        return self.centre + self.radius

    def within(self, other: "Interval | None") -> "Interval":
        """What both allow. They bound the same values, in the same way."""
        if other is None:
            return self
        lower, upper = self.lower.maximum(other.lower), self.upper.minimum(other.upper)
        return Interval.between(lower, upper, self.cumulative, self.span)

    def repeats(self) -> Tensor | float:
        """How many steps each entry adds up, and so how often it holds a layer's bias."""
        return step_numbers(len(self.centre), self.centre) if self.cumulative else 1.0

    def over(self, steps: int) -> "Interval":
        """Bounds on each of the `steps`, at which a constant is repeated."""
        x = self.per_step()
        return replace(x, centre=repeated(x.centre, steps), radius=repeated(x.radius, steps))

    def per_step(self) -> "Interval":
        """Bounds on the single steps."""
        if not self.cumulative:
            return self
        lower, upper = self.lower - earlier(self.upper), self.upper - earlier(self.lower)
        steps = Interval.between(lower.clamp(*self.span), upper.clamp(*self.span), span=self.span)
        return steps.within(self.singles)

    def running(self, steps: int) -> "Interval":
        """Bounds on the sums up to each of the `steps`."""
        if self.cumulative and len(self.centre) == steps:
            return self.within(self.singles and self.per_step().running(steps))
        centre, radius = (repeated(t, steps).cumsum(0) for t in (self.centre, self.radius))
        return Interval(centre, radius, True, self.span)

    def total(self, steps: int) -> "Interval":
        """Bounds on the sum of all `steps`, as a constant."""
        if len(self.centre) == 1:
            return Interval(self.centre * steps, self.radius * steps)
        if self.cumulative:
            return Interval(self.centre[-1:], self.radius[-1:]).within(
                self.singles and self.per_step().total(steps)
            )
        return Interval(self.centre.sum(0, keepdim=True), self.radius.sum(0, keepdim=True))

    def size(self) -> Tensor:
        """A bound on |x| at each step, or on its running sum. Rounding errors are proportional to it."""
        steps = self.per_step()
        size = steps.centre.abs() + steps.radius
        return size.cumsum(0) if self.cumulative else size


def step_numbers(steps: int, like: Tensor) -> Tensor:
    """1, 2, ... T, to broadcast against `like`: [T, ...]."""
    return torch.arange(1, steps + 1, dtype=like.dtype, device=like.device).view(-1, *[1] * (like.ndim - 1))


def repeated(x: Tensor, steps: int) -> Tensor:
    return x.expand(steps, *x.shape[1:])


def earlier(x: Tensor) -> Tensor:
    """What x [T, ...] was at the step before, and zero at the first."""
    return torch.cat([torch.zeros_like(x[:1]), x[:-1]])
