"""A linear model behind Gaussian noise, whose accuracy under any input is a normal probability."""

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.losses import margin
from spikeproof.auditing.running.scoring import margin_in, score
from spikeproof.nn.random import RandomLayer
from tests.auditing.toys import Tricked, check, linear

SIGMA, EPS = 0.15, 0.04
MODEL, X, Y = linear(2, samples=128)


class Noise(RandomLayer):
    def forward(self, x):
        return x + SIGMA * torch.randn(x.shape, generator=self.next_generator(x.device))


def chance_of_right(x):
    """[N], in closed form."""
    weight, logits = MODEL[1].weight, MODEL(x)
    lead = (logits[:, 1] - logits[:, 0]) * (2 * Y - 1)
    return torch.special.ndtr(lead / (SIGMA * (weight[1] - weight[0]).norm()))


def exact_accuracy():
    weight = MODEL[1].weight
    return float(
        chance_of_right((X + EPS * (weight[1 - Y] - weight[Y]).sign().view(X.shape)).clamp(0, 1)).mean()
    )


@pytest.fixture(scope="module")
def result():
    return spikeproof.audit(Tricked(MODEL, before=Noise()), X, Y, eps=EPS, level="quick")


def test_the_headline_is_the_expected_accuracy_of_the_worst_inputs(result):
    worst = chance_of_right(torch.from_numpy(result.adversarial.x))
    assert result.randomized and result.trusted and result.robust == result.protocols.averaged
    assert float(worst.mean()) == pytest.approx(exact_accuracy(), abs=0.005)
    assert result.robust.accuracy == pytest.approx(exact_accuracy(), abs=0.02)
    assert result.clean.accuracy == pytest.approx(float(chance_of_right(X).mean()), abs=0.02)
    left = {point.tries: point.accuracy for point in result.protocols.resubmissions}
    assert left[10] == pytest.approx(float((worst**10).mean()), abs=0.03)


def test_no_sample_keeps_its_clean_input(result):
    assert (result.adversarial.x != result.adversarial.x_clean).reshape(len(X), -1).any(1).all()


def test_protocols_differ_where_each_draw_has_its_own_gradient():
    model = Tricked(MODEL, before=lambda x: 0.5 + (x - 0.5) * (1 + 2 * torch.randn_like(x)))
    result = spikeproof.audit(model, X, Y, eps=0.1, level="quick", draws=2)
    protocols = result.protocols
    assert protocols.known.accuracy + 0.1 < protocols.averaged.accuracy < protocols.redraw.accuracy - 0.05
    assert protocols.averaged.accuracy < protocols.fresh.accuracy < protocols.redraw.accuracy
    assert result.literature["pgd20"] == protocols.redraw.accuracy
    assert not check(result, "draws").passed and protocols.draws[-1].draws > 2


def test_any_attack_runs_under_any_protocol():
    model = Tricked(MODEL, before=lambda x: 0.5 + (x - 0.5) * (1 + 2 * torch.randn_like(x)))
    attacks = [f"sa-pgd(steps=10,protocol={name})" for name in ("known", "averaged", "redraw")]
    known, averaged, redraw = spikeproof.audit(model, X, Y, eps=0.1, attacks=attacks).attacks
    assert known.accuracy < averaged.accuracy < redraw.accuracy
    assert averaged.backward == 16 * 11 * len(X) and redraw.backward < 11 * len(X)


def test_noise_that_no_seed_reaches_is_still_averaged_over():
    own = np.random.default_rng(0)
    model = Tricked(MODEL, before=lambda x: x + SIGMA * torch.from_numpy(own.normal(size=x.shape)).float())
    result = spikeproof.audit(model, X, Y, eps=EPS, level="quick")
    assert result.randomized and result.trusted and result.protocols.known is None
    assert result.robust.accuracy == pytest.approx(exact_accuracy(), abs=0.02)
    with pytest.raises(spikeproof.InputError, match="hold one draw"):
        spikeproof.audit(model, X, Y, attacks="pgd(protocol=redraw)")


def test_only_the_samples_whose_chance_is_open_take_every_choosing_draw():
    sizes, model = [], Tricked(MODEL, before=lambda x: x + 0.02 * torch.randn_like(x))
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    hasty = score(Adapter(model), X, Y, 32, seed=0, hasty=True)
    spent, whole = sum(sizes), score(Adapter(model), X, Y, 32, seed=0)
    assert spent < 20 * len(X) and sum(sizes) - spent == 32 * len(X)
    assert (hasty.correct < 1).any() and (hasty.correct - whole.correct).abs().mean() < 0.02
    safe = whole.danger < -1e-4
    assert (margin_in(whole.danger) - margin(MODEL(X), Y))[safe].abs().median() < 0.01
    assert not margin_in(whole.danger[whole.correct < 1]).any()
