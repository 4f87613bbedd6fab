"""SDA, SpikeFool and swap, whose output must be a stream of events."""

import pytest
import torch

from spikeproof.attacks.best import Best
from spikeproof.attacks.climb import Iterate
from spikeproof.attacks.route import Route
from spikeproof.attacks.swap import swapping
from spikeproof.attacks.target import Access
from spikeproof.attacks.threat import Threat
from spikeproof.nn.gradients import PDSG
from tests.attacks.bench import (
    FRAMES,
    best_lead,
    inputs,
    labels,
    launch,
    linear,
    run,
    spiking,
    threat_for,
    unbreakable,
)

both = pytest.mark.parametrize("name", ["sda", "spikefool"])


@both
@pytest.mark.parametrize("largest", [1, 3])
def test_a_spiking_model_falls_to_whole_counts_no_larger_than_its_own(name, largest):
    model, x = spiking(FRAMES), inputs(FRAMES).clamp_max(largest)
    y = labels(model, x)
    x_adv = run(name, model, x, y, threat_for("l0", FRAMES, 40), Access(Route(PDSG())))
    assert (labels(model, x_adv) != y).all()
    assert set(x_adv.unique().tolist()) == set(range(largest + 1))
    assert ((x_adv != x).flatten(1).sum(1) <= 40).all()


def test_sda_finds_the_fewest_flips_on_a_linear_model():
    model, x = linear(FRAMES, 2), inputs(FRAMES).clamp_max(1)
    y, budgets = labels(model, x), [threat_for("l0", FRAMES, eps) for eps in range(1, 31)]
    fewest = 1 + torch.stack([best_lead(model, x, y, threat) < 0 for threat in budgets]).sum(0)
    assert (run("sda", model, x, y, budgets[-1]) != x).flatten(1).sum(1).equal(fewest)


def test_sda_keeps_to_its_queries():
    model, x = unbreakable(linear(FRAMES)), inputs(FRAMES, 1)
    _, target = launch("sda", model, x, torch.tensor([0]), threat_for("l0", FRAMES, 300), queries=45)
    # Rounds of 10, 20 and 15 tries, a gradient before and after each, and a look at the result.
    assert (target.trace.forward, target.trace.backward) == (45 + 4 + 1, 4)


@both
def test_empty_frames_and_a_budget_beyond_their_size(name):
    model, x = linear(FRAMES), torch.zeros(2, *FRAMES)
    y = labels(model, x)
    x_adv = run(name, model, x, y, threat_for("l0", FRAMES, 10**6))
    assert (labels(model, x_adv) != y).all()
    assert x_adv.unique().tolist() == [0, 1]


@both
def test_one_entry_goes_as_far_as_the_largest_count_allows(name):
    model, x = linear((1, 1, 1, 3), 2), torch.tensor([1.0, 4.0, 0.0]).view(1, 1, 1, 1, 3)
    model[1].weight.copy_(torch.tensor([[0, 0, 0], [1, 0, 0.1]]))
    model[1].bias.copy_(torch.tensor([3.5, 0]))
    assert run(name, model, x, torch.tensor([0]), threat_for("l0", FRAMES, 1)).flatten().tolist() == [4, 4, 0]


@pytest.mark.parametrize(("rival", "expected"), [(1.05, [0, 0, 0, 0]), (1.2, [1, 2, 0, 0])])
def test_swap_gives_up_a_change_of_its_best_input_only_for_a_clearly_better_one(rival, expected):
    x, row = torch.tensor([[1.0, 0, 0, 0]]), torch.tensor([0])
    best = Best(None, torch.zeros_like(x), row)
    move = swapping(None, x, Threat("l0", 1, 0, 2), 10, 1.0, best)
    gradient = torch.tensor([[-1.0, rival / 2, -9, 0.1]])
    assert move(Iterate(x, x, x), gradient, row, 0, None).x_adv[0].tolist() == expected
