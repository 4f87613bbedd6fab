"""Per-sample losses that an attack raises. logits: [N, K]; labels: [N]; result: [N]."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

LossName = Literal["ce", "margin", "cw"]


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits, y, reduction="none")


def margin(logits: Tensor, y: Tensor) -> Tensor:
    """The best wrong logit minus the true one. Positive means misclassified, and it never saturates."""
    return logits.scatter(1, y[:, None], -torch.inf).max(1).values - _pick(logits, y)


def targeted_margin(logits: Tensor, y: Tensor, goal: Tensor) -> Tensor:
    return _pick(logits, goal) - _pick(logits, y)


def carlini_wagner(logits: Tensor, y: Tensor) -> Tensor:
    """The margin, flat once the wrong class leads by 50."""
    return margin(logits, y).clamp_max(50)


def likeliest_rivals(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """[N, J]: up to `count` wrong classes, likeliest first. Ties go to the lower index."""
    ranked = logits.scatter(1, y[:, None], -torch.inf).argsort(dim=1, descending=True, stable=True)
    return ranked[:, : min(count, logits.shape[1] - 1)]


def rival(logits: Tensor, y: Tensor, rank: int) -> Tensor:
    """The wrong class with the `rank`-th highest logit, counted from 1, or the last where there are fewer."""
    return likeliest_rivals(logits, y, rank)[:, -1]


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0]


LOSSES: dict[str, Callable[..., Tensor]] = {
    "ce": cross_entropy,
    "margin": margin,
    "cw": carlini_wagner,
}
