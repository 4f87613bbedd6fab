"""Telling from its values whether a function is flat almost everywhere, and finding all its thresholds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.adapters.foreign.detection.thresholds import FAR, HALVINGS, collapsed

Elementwise = Callable[[Tensor], Tensor]

NEAREST = 8  # So many thresholds around a membrane contribute to its slope.
MOST_THRESHOLDS, MOST_POINTS = 2048, 2**23
REACHES = (FAR, 256.0, 4.0, 1 / 16)  # The search narrows until the thresholds can be counted.
GRID_POINTS, SPLITS = 64, 24
SCALES, NUDGE, MOST_SLOPED = (1.0, 0.1, 10.0, 0.01, 100.0), 1e-4, 0.002


@dataclass(frozen=True)
class Staircase:
    """An elementwise function that jumps by `heights` at `thresholds`, and is flat between them.

    Neurons with the same thresholds form a group, such as a channel. Each tensor has one row for each group.
    """

    groups: tuple[int, ...]  # The membrane's shape, with 1 for each axis along which nothing differs.
    thresholds: Tensor  # [groups, K], ascending.
    heights: Tensor  # [groups, K]
    spacing: Tensor  # [groups, 1]: the usual gap between thresholds, which is the unit of distance.
    limits: tuple[float, float]  # Where the search ended, on each side on which the steps go on.

    @property
    def count(self) -> int:
        return self.thresholds.shape[1]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [self.groups]

    def distance(self, args: tuple) -> Tensor:
        """The membrane itself. Only `edges` knows the thresholds."""
        return args[0]

    def edges(self, membrane: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The distance to each of the nearest thresholds, with the factor that its slope takes."""
        rows, count = _rows(membrane.float(), self.groups), self.count
        if self.limits != (-math.inf, math.inf):
            rows = rows - ((rows - rows.clamp(*self.limits)) / self.spacing).round() * self.spacing
        first = rows.new_zeros((len(rows), 1), dtype=torch.long)
        if count > NEAREST:
            above = torch.searchsorted(self.thresholds, rows.contiguous())
            first = (above - NEAREST // 2).clamp(0, count - NEAREST)
        for slot in range(min(count, NEAREST)):
            # A threshold keeps its slot as the membrane moves, and so keeps its adaptive statistics.
            index = first + (slot - first) % NEAREST
            distance = (rows - self.thresholds.gather(1, index)) / self.spacing
            factor = (self.heights.gather(1, index) / self.spacing).expand_as(rows)
            yield _from_rows(distance, self.groups, membrane), _from_rows(factor, self.groups, membrane)

    def nearest_edge(self, membrane: Tensor) -> tuple[Tensor, float] | None:
        """As `edges`, for the nearest threshold alone. None unless all steps of all neurons are alike."""
        if self._even is None:
            return None
        (first, spacing, height), (low, high) = self._even, self.limits
        place = (membrane.float() - first).div_(spacing)
        ends = 0 if low == -math.inf else -math.inf, self.count - 1 if high == math.inf else math.inf
        return place.sub_(place.round().clamp_(*ends)), height / spacing

    @cached_property
    def _even(self) -> tuple[float, float, float] | None:
        """The first threshold, the gap between two and the height of each."""
        gaps, height = self.thresholds.diff(dim=1), self.heights[0, 0]
        if len(gaps) > 1 or not gaps.numel():
            return None
        even = torch.allclose(gaps, gaps.mean(), rtol=0.01) and torch.allclose(
            self.heights, height, rtol=0.01
        )
        return (float(self.thresholds[0, 0]), float(gaps.mean()), float(height)) if even else None

    def spanning(self, like: Tensor, width: float = 1.0) -> Tensor:
        """Membranes in the shape of `like`, each within `width` half stairs of one of the thresholds."""
        shape, generator = _rows(like, self.groups).shape, seeds.generator(0)
        index = (torch.rand(shape, generator=generator) * self.count).long().to(like.device)
        side = (torch.rand(shape, generator=generator) - 0.5).to(like.device)
        rows = self.thresholds.gather(1, index) + side * width * self.spacing
        return _from_rows(rows.clamp(*self.limits), self.groups, like).to(like.dtype)


@torch.no_grad()
def is_flat(function: Callable[..., Tensor], like: Sequence[Tensor], may_rescale: bool = False) -> bool:
    """Whether `function` is flat almost everywhere, on arguments of the shapes of `like`.

    It gets random arguments of several scales, so it does not matter whether the samples excite it. An output has
    a slope where it moves under both of two small nudges in a row. A jump moves it only once. If the function
    `may_rescale` by its largest arguments, as some quantizers do, those are not nudged.
    """
    generator = seeds.generator(0)
    for scale in SCALES:
        nudge = max(NUDGE, 4 * torch.finfo(like[0].dtype).eps * max(scale, 1)) * min(scale, 1)
        draws = [torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in like]
        draws[1:] = [draw + draw.sign() / 4 for draw in draws[1:]]  # These may be divisors.
        moves = [nudge * draw.roll(1).sign() * ((draw.abs() < 1) | (not may_rescale)) for draw in draws]
        outputs = []
        for count in range(3):
            try:
                with seeds.global_seed(0, device=like[0].device):
                    outputs.append(
                        function(*(scale * a + count * b for a, b in zip(draws, moves, strict=True)))
                    )
            except Exception:  # The user's function may refuse such values; a step would not.
                return False
        values = torch.stack(outputs).float()
        first = values[0].nan_to_num(0.0, 0.0, 0.0)
        noise = (
            8 * torch.finfo().eps * (1 + scale) * first.abs() + 0.02 * nudge * first.std(correction=0) / scale
        )
        if not (values.diff(dim=0).abs() > noise).all(0).float().mean() <= MOST_SLOPED:
            return False
    return True


@torch.no_grad()
def find_staircase(function: Elementwise, like: Tensor, guess: Staircase | None) -> Staircase | None:
    """The staircase that `function` is on tensors such as `like`, if it is one. `guess` is tried first."""

    def values(membrane: Tensor) -> Tensor:
        return function(membrane.to(like.dtype)).float().nan_to_num(0.0)

    try:
        if guess and _fits(guess, like) and _holds(guess, values, like):
            return guess
        if not (is_flat(function, [like]) and _is_elementwise(values, like)):
            return None
        groups = _groups(values, like)
        found = next(filter(None, (_search(values, like, groups, reach) for reach in REACHES)), None)
        return found if found and _holds(found, values, like) else None
    except Exception:  # As above.
        return None


def _is_elementwise(values: Elementwise, like: Tensor) -> bool:
    """Whether half of the outputs stay as they are when the other half's inputs change."""
    first, second = 3 * torch.randn(2, *like.shape, generator=seeds.generator(0)).to(like.device)
    kept = second > 0
    return not (_differ(values(first), values(first.where(kept, 2 * second)), first, like) & kept).any()


def _groups(values: Elementwise, like: Tensor) -> tuple[int, ...]:
    """Neurons are taken for alike if they have the same lowest threshold, first step and extreme values."""
    below, above = (torch.full_like(like, end, dtype=torch.float32) for end in (-FAR, FAR * math.pi / 3))
    lowest, highest = values(below), values(above)
    for _ in range(HALVINGS):
        middle = (below + above) / 2
        jumped = _differ(values(middle), lowest, below, like)
        below, above = below.where(jumped, middle), middle.where(jumped, above)
    signs = (lowest, highest, above, values(above))
    return tuple(
        torch.broadcast_shapes((1,) * like.ndim, *(getattr(collapsed(s), "shape", ()) for s in signs))
    )


def _search(values: Elementwise, like: Tensor, groups: tuple[int, ...], reach: float) -> Staircase | None:
    """Keep splitting each interval whose ends differ. On a slope their number grows without end."""
    count = math.prod(groups)

    def at(points: Tensor) -> Tensor:
        # The function is only ever called in its own shape, with as many points as that holds.
        room = like.numel() // count
        padded = torch.nn.functional.pad(points, (0, -points.shape[1] % room))
        parts = [_rows(values(_from_rows(part, groups, like)), groups) for part in padded.split(room, 1)]
        return torch.cat(parts, 1)[:, : points.shape[1]]

    side = reach * torch.logspace(-7, 0, GRID_POINTS, device=like.device)
    grid = torch.cat([-side.flip(0), side * math.pi / 3]).expand(count, -1)  # No midpoint is a round number.
    ends = torch.stack([grid, at(grid)])
    left, right = ends[..., :-1], ends[..., 1:]  # Each holds points and values: [2, groups, intervals].
    for _ in range(SPLITS):
        middle = (left[0] + right[0]) / 2
        middle = torch.stack([middle, at(middle)])
        left, right = torch.cat([left, middle], 2), torch.cat([middle, right], 2)
        jumps = _differ(left[1], right[1], left[0].abs().maximum(right[0].abs()), like)
        most = int(jumps.sum(1).max())
        if not 0 < most <= min(MOST_THRESHOLDS, MOST_POINTS // count):
            return None
        kept = left[0].where(jumps, math.inf).argsort(1)[:, :most]
        left, right = (part.gather(2, kept.expand(2, -1, -1)) for part in (left, right))
    real = jumps.gather(1, kept)
    thresholds, heights = right[0].where(real, 2 * FAR), (right[1] - left[1]) * real
    # A sign makes two half steps at one point, with no gap worth the name.
    gaps = thresholds.diff(dim=1, append=thresholds[:, -1:])
    gaps = gaps.where((gaps > 1e-5 * (thresholds.abs() + 1e-2)) & (gaps < FAR), math.nan)
    outside = at(grid.new_tensor([-FAR, FAR]).expand(count, -1)) - ends[1][:, [0, -1]]
    low, high = ((outside.abs() > heights.abs().amax(1, keepdim=True) / 2).any(0) & (reach < FAR)).tolist()
    limits = (-0.9 * reach if low else -math.inf, 0.9 * reach if high else math.inf)
    return Staircase(groups, thresholds, heights, gaps.nanmedian(1, keepdim=True)[0].nan_to_num(1.0), limits)


def _fits(staircase: Staircase, like: Tensor) -> bool:
    sizes = zip(staircase.groups, like.shape, strict=False)
    return len(staircase.groups) == like.ndim and all(group in (1, size) for group, size in sizes)


def _holds(staircase: Staircase, values: Elementwise, like: Tensor) -> bool:
    """Whether the staircase predicts how the function changes from one tensor of membranes to another."""
    levels = torch.nn.functional.pad(staircase.heights.cumsum(1), (1, 0))
    spanning, errors = staircase.spanning(like), []
    lower = spanning.amin().clamp_max(0).expand_as(like) * 0.97
    for membrane in (spanning, lower):
        rows = _rows(membrane.float(), staircase.groups).contiguous()
        predicted = levels.gather(1, torch.searchsorted(staircase.thresholds, rows, right=True))
        errors.append(_rows(values(membrane), staircase.groups) - predicted)
    wrong = (errors[0] - errors[1]).abs() > 0.05 * staircase.heights.abs().amax(1, keepdim=True) + 1e-6
    return bool(wrong.float().mean() <= 0.01)


def _differ(a: Tensor, b: Tensor, membrane: Tensor, like: Tensor) -> Tensor:
    """Beyond the rounding that `(hard - soft).detach() + soft` leaves, where `soft` is as large as the membrane."""
    return (a - b).abs() > torch.finfo(like.dtype).eps * (4 * a.abs().maximum(b.abs()) + 2 * membrane.abs())


def _axes(groups: tuple[int, ...]) -> list[int]:
    return sorted(range(len(groups)), key=lambda axis: groups[axis] == 1)


def _rows(tensor: Tensor, groups: tuple[int, ...]) -> Tensor:
    """[groups, all else]"""
    return tensor.permute(_axes(groups)).reshape(math.prod(groups), -1)


def _from_rows(rows: Tensor, groups: tuple[int, ...], like: Tensor) -> Tensor:
    axes = _axes(groups)
    return rows.reshape([like.shape[axis] for axis in axes]).movedim(list(range(len(axes))), axes)
