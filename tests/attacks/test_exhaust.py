"""Trying every input means exactly those that the threat allows."""

import math
from itertools import product

import pytest
import torch
from torch import nn

from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.exhaust import exhaust, few_enough
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from tests.attacks import bench

COUNTS, SPIKES = [[2, 0], [0, 1], [1, 0], [0, 0]], [[1, 0], [1, 1], [0, 0], [1, 0]]


def exhausted(model, x, threat):
    target = Target(Adapter(model), x, y := torch.zeros(1, dtype=torch.long), threat, Access(batch_size=7))
    return exhaust(target, x, y, threat), bool(target.trace.exhausted)


@pytest.mark.parametrize(
    ("x", "threat"),
    [
        (SPIKES, Threat("l0", 0)),
        (SPIKES, Threat("l0", 3)),
        (SPIKES, Threat("l0", 99)),
        (COUNTS, Threat("l0", 2, -1, 2.5)),
        (SPIKES, Threat("shift", 1)),
        (COUNTS, Threat("shift", 1, high=math.inf)),
        (COUNTS, Threat("shift", 9, high=2)),
    ],
    ids=str,
)
def test_each_allowed_input_is_tried_once_and_no_other(x, threat):
    x = torch.tensor([x]).float()
    candidates = torch.tensor(list(product(range(int(threat.low), int(threat.low) + 4), repeat=8)))
    candidates = candidates.float().view(-1, 4, 2)
    allowed = candidates[threat.contains(candidates, x.expand_as(candidates))]
    model = bench.unbreakable(bench.linear((4, 2)))
    x_adv, done = exhausted(model, x, threat)
    assert done and x_adv.equal(x)
    assert sorted(torch.cat(model.seen).tolist()) == allowed.tolist()
    assert not few_enough(x, threat, len(allowed) - 1) and few_enough(x, threat, 2 * len(allowed))


def test_the_one_input_that_fools_the_model_is_found():
    x, needle = torch.tensor([SPIKES]).float(), torch.tensor([[[0.0, 1], [1, 0], [1, 0], [1, 0]]])
    model = nn.Sequential(nn.Flatten(), nn.Linear(8, 2)).requires_grad_(False)
    model[1].weight.copy_(torch.cat([0 * needle, 2 * needle - 1]).flatten(1))
    model[1].bias.copy_(torch.tensor([3.5, 0]))
    for threat in (Threat("shift", 1), Threat("l0", 4)):
        x_adv, done = exhausted(model, x, threat)
        assert x_adv.equal(needle) and not done
    assert exhausted(model, x, Threat("l0", 3))[1]
