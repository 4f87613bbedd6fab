"""Scoring inputs on the model as deployed. A prediction is the argmax, so a tie goes to the lower class."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.losses import margin
from spikeproof.attacks.threat import TINY
from spikeproof.records import intervals
from spikeproof.records.audit import Accuracy, Resubmission

RESUBMISSIONS = (1, 2, 5, 10, 20, 50, 100)
# In a randomized model's danger, the margin ranks the inputs whose error rate is next to nothing.
MARGIN_WEIGHT = 1e-3
# A chance is settled if the mean margin over the first draws lies this many deviations from zero.
FIRST_DRAWS, SETTLED = 8, 7.0


class Score(NamedTuple):
    """Each is [N]. `correct` is the share of draws that were right; of two inputs, the worse has more `danger`."""

    correct: Tensor
    danger: Tensor
    prediction: Tensor


@torch.no_grad()
def score(
    model: Adapter, x: Tensor, y: Tensor, draws: int, seed: int, hasty: bool = False, clean: bool = False
) -> Score:
    """`draws` is 0 for a model without randomness, whose danger is its margin loss.

    With `hasty`, the first draws stand in for the others where they settle a sample's chance. That can miss a
    rare error, so it serves only to choose between inputs. On `clean` inputs the attacker controls nothing else.
    """
    if not draws:
        return _score_once(model, x, y, clean)
    made = min(draws, FIRST_DRAWS) if hasty else draws
    first = _score_draws(model, x, y, range(made), seed)
    correct, margins, predictions = scores = [part[torch.arange(draws) % made] for part in first]
    unsettled = ~(first.danger.mean(0).abs() > SETTLED * first.danger.std(0, correction=0))
    if made < draws and unsettled.any():
        later = _score_draws(model, x[unsettled], y[unsettled], range(made, draws), seed)
        for part, values in zip(scores, later, strict=True):
            part[made:, unsettled] = values
    # The error rate, smoothed on the scale of the noise so that few draws can still rank two inputs.
    scaled = margins / margins.std(0, correction=0).clamp_min(TINY)
    danger = (4 * scaled).sigmoid().mean(0) + MARGIN_WEIGHT * margins.mean(0).atan()
    return Score(correct.mean(0), danger, predictions.mode(0).values)


def margin_in(danger: Tensor) -> Tensor:
    """The mean margin loss behind a randomized model's `danger`, or zero where the noise may reach the boundary."""
    return (danger / MARGIN_WEIGHT).clamp(1e-6 - math.pi / 2, 0).tan()


def _score_draws(model: Adapter, x: Tensor, y: Tensor, draws: range, seed: int) -> Score:
    """Each part is [draws, N]."""
    scores = []
    for draw in draws:
        with model.draw(seeds.derive(seed, draw)):
            scores.append(_score_once(model, x, y))
    return Score(*map(torch.stack, zip(*scores, strict=True)))


def _score_once(model: Adapter, x: Tensor, y: Tensor, clean: bool = False) -> Score:
    logits = model.deployed(x) if clean else model.attacked(x, y)
    prediction = logits.argmax(1)
    loss = margin((model.forward(x) if model.unsquash else logits).float(), y).nan_to_num(0.0)
    danger = torch.where(prediction == y, loss.clamp_max(-TINY), loss.clamp_min(TINY))
    return Score((prediction == y).cpu().double(), danger.cpu(), prediction.cpu())


def mean(correct: Tensor) -> float:
    return float(correct.sum()) / len(correct)


def with_interval(correct: Tensor) -> Accuracy:
    """The mean of `correct` [N] with its 95% interval, which errs wide where entries are fractions."""
    return intervals.wilson(mean(correct), len(correct))


def resubmissions(correct: Tensor, draws: int) -> list[Resubmission]:
    """The mean of pⁿ. With c of R draws right, C(c, n) / C(R, n) estimates pⁿ without bias; (c/R)ⁿ does not."""
    counts = (correct * draws).round().long().tolist()
    return [
        Resubmission(
            tries=n, accuracy=sum(math.comb(c, n) for c in counts) / math.comb(draws, n) / len(counts)
        )
        for n in RESUBMISSIONS
        if n <= draws
    ]
