"""ε and the range by channel, on linear models whose worst input is known."""

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof import InputError
from spikeproof.attacks.catalog import ATTACKS

# The second channel is a thousand times as wide as the first, and the third may not move.
RANGES, EPS = [(0, 1), (-500, 500), (2, 3)], [0.15, 60.0, 0.0]
SHAPES = {"CL": (3, 5), "TF": (5, 3), "CHW": (3, 2, 3), "HWC": (2, 4, 3), "FT": (3, 4)}


def problem(axes, count=24):
    """A model, its samples, and which of them withstand every allowed change."""
    shape, generator = SHAPES[axes], torch.Generator().manual_seed(1)
    along = [3 if letter in "CF" else 1 for letter in axes]
    low, high, eps = (
        torch.tensor(values).float().view(along) for values in (*zip(*RANGES, strict=True), EPS)
    )
    x = low + (high - low) * torch.rand(count, *shape, generator=generator).mul(1.2).sub(0.1).clamp(0, 1)
    weight = torch.randn(shape, generator=generator) / (high - low)
    model = nn.Sequential(nn.Flatten(), nn.Linear(weight.numel(), 2))
    model[1].weight.data = torch.stack([0 * weight, weight]).flatten(1)
    model[1].bias.data = torch.stack([torch.tensor(0.0), 0.01 - (x * weight).flatten(1).sum(1).median()])
    y = model(x).argmax(1)
    worst = (x - eps * weight.sign() * (2 * y - 1).view(-1, *[1] * len(shape))).clamp(low, high)
    holds = model(worst).argmax(1) == y
    assert 2 < holds.sum() < count - 2
    return model, x, y, holds, (low, high, eps)


@pytest.mark.parametrize("axes", SHAPES)
def test_the_audit_and_the_proof_meet_at_the_exact_figure(axes):
    model, x, y, holds, (low, high, eps) = problem(axes)
    result = spikeproof.audit(model, x, y, [EPS], range=RANGES, axes=axes, level="quick")
    found = torch.from_numpy(result.adversarial.x)
    assert result.trusted and result.record.threat.channel_eps == EPS
    assert torch.equal(model(found).argmax(1) == y, holds)
    assert ((found - x).abs() <= eps * 1.001).all() and torch.equal(found, found.clamp(low, high))
    assert torch.equal(
        spikeproof.certify(model, x, y, "0.15:60:0", range="0,1:-500,500:2,3", axes=axes), holds
    )


@pytest.mark.parametrize("norm", ["linf", "l2", "l0", "shift"])
def test_no_attack_leaves_a_channels_budget_or_range(norm):
    model, x, *_ = problem("TF")
    flags = {"eps": [EPS] if norm == "linf" else 1, "range": RANGES}
    if norm in ("l0", "shift"):
        x, flags["range"] = (x > x.mean((0, 1))) * torch.tensor([1.0, 3, 2]), [(0, 1), (0, 3), (0, 2)]
    brief = {"square": "square(queries=30)", "random": "random(queries=5)", "cw-l2": "cw-l2(steps=10)"}
    names = [
        name for name, attack in ATTACKS.items() if norm in attack.norms and name not in ("pixle", "transfer")
    ]
    attacks = [brief.get(name, name) for name in names]
    result = spikeproof.audit(model, x, model(x).argmax(1), norm=norm, axes="TF", attacks=attacks, **flags)
    assert [each.name for each in (*result.record.attacks, *result.record.unbounded) if each.rejected] == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"eps": "0.1:0.2"}, "2 values.*3 channels"),
        ({"eps": "0.1:1:0,0.2:1:0"}, "one proportion"),
        ({"eps": "0.1:-1:0"}, "zero or more"),
        ({"norm": "l2"}, "Only under linf"),
        ({"eps": None}, "own units"),
        ({"range": [(0, 1), (-500, 500)]}, "2 pairs.*3 channels"),
        ({"range": [(0, 0.5), (-500, 500), (2, 3)]}, "Channel 0"),
        ({"range": "-1e300,1e300"}, "write inf"),
        ({"range": [(0, 1), 2]}, "Expected LOW,HIGH"),
    ],
)
def test_what_does_not_fit_the_channels_is_refused(changes, cause):
    model, x, y, *_ = problem("CL")
    with pytest.raises(InputError, match=cause):
        spikeproof.audit(model, x, y, **{"eps": [EPS], "range": RANGES, "attacks": "fgsm"} | changes)
