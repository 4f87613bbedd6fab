"""Audits under the shift threat."""

import math

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.attacks.threat import Threat
from tests.attacks import bench


class Opaque(nn.Module):
    """A linear model that gets no certificate, so that the attacks alone decide."""

    def __init__(self, model, change=torch.clone):
        super().__init__()
        self.model, self.change = model, change

    def forward(self, x):
        return self.model(self.change(x) + 1e-9 * x.sin())


def task(classes=3):
    model, x = bench.linear(bench.FRAMES, classes), bench.inputs(bench.FRAMES, 30)
    frames = model[1].weight.view(classes, bench.FRAMES[0], -1)
    frames.lerp_(frames.mean(1, keepdim=True), 0.96)
    return model, x, bench.labels(model, x)


def test_a_linear_model_gets_its_exact_accuracy():
    model, x, y = task()
    result = spikeproof.audit(Opaque(model), x, y, eps="0,1", norm="shift", level="quick")
    threats = [Threat("shift", eps, high=math.inf) for eps in (0, 1)]
    exact = [int((bench.best_lead(model, x, y, threat) <= 0).sum()) / 30 for threat in threats]
    assert exact[0] > exact[1] > 0
    assert [point.robust.accuracy for point in result.curve] == exact
    assert result.trusted and result.certified is None
    assert threats[-1].contains(torch.from_numpy(result.adversarial.x), x).all()
    assert {"convergence", "larger-budget", "random-sampling", "black-box"} <= {c.name for c in result.checks}


def test_a_hidden_gradient_gives_no_trusted_figure_above_the_truth():
    model, x, y = task()
    hidden = Opaque(model, lambda x: torch.tensor(x.tolist()))
    result = spikeproof.audit(hidden, x[:8], y[:8], eps=1, norm="shift", level="quick")
    exact = (bench.best_lead(model, x, y, Threat("shift", 1))[:8] <= 0).float().mean()
    assert exact > 0 and (result.robust.accuracy == exact or not result.trusted)


def test_supplied_inputs_count_only_if_they_are_retimings():
    model, x, y = task()
    supplied = torch.cat([x[:10].roll(1, 1), x[10:20] + 1, x[20:]])
    result = spikeproof.audit(
        model, x, y, eps=1, norm="shift", adversarial=supplied, attacks="random(queries=1)"
    )
    assert [attack.rejected for attack in result.attacks if attack.name == "supplied"] == [20]


def test_a_randomized_model_is_audited_over_draws():
    model, x, y = task(2)
    noisy = Opaque(model, lambda x: x + 0.01 * torch.randn_like(x))
    result = spikeproof.audit(noisy, x[:6], y[:6], eps=1, norm="shift", level="quick", draws=2)
    exact = (bench.best_lead(model, x, y, Threat("shift", 1))[:6] <= 0).float().mean()
    assert result.randomized and result.robust.accuracy == pytest.approx(float(exact), abs=0.15)


@pytest.mark.parametrize(
    ("shape", "scale", "eps", "cause"),
    [
        (bench.IMAGE, 1, 1, "needs event frames"),
        (bench.FRAMES, 0.5, 1, "not whole counts"),
        (bench.FRAMES, 1, None, "frames by which an event may move"),
    ],
)
def test_what_cannot_be_shifted_is_refused(shape, scale, eps, cause):
    x = scale * bench.inputs(shape).round()
    with pytest.raises(spikeproof.InputError, match=cause):
        spikeproof.audit(bench.linear(shape), x, torch.arange(6) % 5, eps=eps, norm="shift")
