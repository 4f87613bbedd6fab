"""What the audit finds inside a model, and the searches that use it."""

from itertools import pairwise

import pytest
import torch
from torch import nn

from spikeproof import seeds
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.interior import look_inside
from spikeproof.attacks.interior_target import InteriorTarget
from spikeproof.attacks.losses import margin
from spikeproof.attacks.recode import recode
from spikeproof.attacks.solve import solve
from spikeproof.attacks.threat import Threat
from spikeproof.nn import LIF

X = torch.rand(24, 6, generator=seeds.generator("inputs"))
STEPS, ENCODER = 5, LIF(tau=None)


def trains(x):
    return ENCODER(x.expand(STEPS, -1, -1))


class Net(nn.Module):
    def __init__(self, function, *widths):
        super().__init__()
        with seeds.global_seed(*widths):
            self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.function = function
        self.requires_grad_(False)

    def forward(self, x):
        return self.function(x, *self.layers)


def inside(model, x, y, threat, recodes=False):
    found = look_inside(model, X, 0, continuous=True, steady=True)
    return InteriorTarget(found, recodes, Adapter(model), x, y, threat)


@pytest.mark.parametrize(
    ("function", "width"),
    [
        (lambda x, a: a(trains(x)).mean(0), 6),
        (lambda x, a: a(trains(x).flatten(0, 1)).view(STEPS, -1, 2).mean(0), 6),
        (lambda x, a: sum(a(step) * number for number, step in enumerate(trains(x))), 6),
        (lambda x, a: a(trains(x).transpose(0, 1).flatten(1)), 30),
        (lambda x, a: trains(x).permute(1, 2, 0).flatten(1) @ a.weight.T, 30),
    ],
    ids=["time-first", "merged", "step-by-step", "flat", "time-last"],
)
def test_the_best_spike_trains_are_chosen_however_they_are_laid_out(function, width):
    model, threat = Net(function, width, 2), Threat("linf", 0.15)
    model.function = lambda x, a: function(x, a) + torch.tensor([100.0, 0])
    x, y = X[:3], torch.zeros(3, dtype=torch.long)
    x_adv = recode(inside(model, x, y, threat, recodes=True), x, y, threat, steps=2)
    # The margin is a sum over the entries, so each one's best value can be found alone.
    moves = (0.15 * torch.linspace(-1, 1, 101)[:, None, None] * torch.eye(6)).flatten(0, 1)
    for clean, found in zip(x, margin(model(x_adv), y), strict=True):
        start, lead = (model(each).diff()[:, 0] for each in (clean[None], (clean + moves).clamp(0, 1)))
        assert found == pytest.approx(float(start + (lead - start).view(101, 6).amax(0).sum()), abs=1e-3)
    threat = Threat("l2", 0.2)
    x_adv = recode(inside(model, x, y, threat, recodes=True), x, y, threat, steps=2)
    assert threat.contains(x_adv, x).all() and (margin(model(x_adv), y) > margin(model(x), y)).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: a(x.expand(STEPS, -1, -1) * torch.arange(STEPS)[:, None, None]).mean(0),
        lambda x, a: a((8 * x).round().expand(STEPS, -1, -1)).mean(0),
        lambda x, a: a(trains((x + x.roll(1, 1)) / 2)).mean(0),
        lambda x, a: a(trains(x)).mean(0) + x[:, :2],
    ],
    ids=["smooth", "same-at-each-step", "mixes-entries", "bypassed"],
)
def test_what_is_no_encoder(function):
    assert look_inside(Net(function, 6, 2), X, 0, continuous=True, steady=True).encoder is None


def test_counts_get_a_margin_that_moves_between_spikes_and_keep_their_prediction():
    model = Net(lambda x, a: trains(a(3 * x) + 0.5).sum(0), 6, 4)
    logits, y = model(X), model(X).argmax(1)
    finer = inside(model, X, y, Threat("linf", 0.1)).logits(X)
    assert finer.argmax(1).equal(y)
    assert len(margin(logits, y).unique()) <= STEPS + 1 and len(margin(finer, y).unique()) == len(X)


@pytest.mark.parametrize(("width", "breakable"), [(0.002, True), (-0.002, False)])
def test_the_solver_finds_a_thin_corner_where_there_is_one(width, breakable):
    """The wrong class needs all four neurons, which fire together only in a tiny square."""
    model = Net(lambda x, a, b: b(ENCODER(a(x)[None]))[0], 6, 4, 2)
    first, last = model.layers
    first.weight.copy_(torch.cat([torch.eye(2, 6), -torch.eye(2, 6)]))
    first.bias.copy_(1 + width + torch.tensor([-0.53, -0.46, 0.53, 0.46]))
    last.weight.copy_(torch.tensor([[0.0] * 4, [1.0] * 4]))
    last.bias.copy_(torch.tensor([3.5, 0]))
    x, y, threat = torch.full((1, 6), 0.5), torch.zeros(1, dtype=torch.long), Threat("linf", 0.1)
    x_adv = solve(inside(model, x, y, threat), x, y, threat)
    assert threat.contains(x_adv, x).all() and bool(model(x_adv).argmax() == 1) == breakable
