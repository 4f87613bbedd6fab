"""Each derived bound against a Monte Carlo estimate of the quantity that it is meant to control."""

import pytest
import torch

from benchmarks.ctrw.bounds import ceiling_trial, floor_trial, linear_case
from spikeproof.defenses.ctrw_bounds import derived_ceiling, derived_floor
from spikeproof.nn import RandomWeight
from tests.training import tiny


@pytest.mark.parametrize("mean", [torch.ones(300), torch.linspace(0.2, 1.5, 300)])
@pytest.mark.parametrize(("eps_r", "alpha"), [(0.5, -1.0), (0.1, -0.002)])
def test_the_printed_floor_meets_equation_1_with_sampled_weights(mean, eps_r, alpha):
    floor = derived_floor(mean, eps_r, alpha, "printed")
    layer = RandomWeight(mean.shape, floor=floor, ceiling=floor)
    layer.mean.data = mean
    first, second = layer.sample(2, 2000).detach()
    top = eps_r * first.norm(dim=1) * second.norm(dim=1) - mean.sum()
    assert 300 * floor == pytest.approx(float((top / (alpha * first.abs().sum(1))).mean()), rel=0.01)


def test_the_printed_floor_breaks_its_promise():
    trial = floor_trial(torch.ones(300), 0.5, -1.0, "printed", pairs=1000)
    assert trial["promised"] > 0.15 and trial["measured"] == 0 and trial["cosine"] > 0.999


@pytest.mark.parametrize("mean", [torch.ones(500), torch.linspace(-1, 3, 500)])
@pytest.mark.parametrize(("eps_r", "alpha"), [(0.5, -1.0), (0.2, 0.0), (0.8, 2.0)])
def test_the_corrected_floor_gives_the_promised_probability(mean, eps_r, alpha):
    trial = floor_trial(mean, eps_r, alpha, "corrected", pairs=3000)
    assert trial["measured"] == pytest.approx(trial["promised"], abs=0.03)


@pytest.mark.parametrize(("formula", "by_hand"), [("printed", 1 / (2 * 8 * 8)), ("corrected", 1 / (2 * 2))])
def test_the_ceiling_of_a_linear_model_by_hand(formula, by_hand):
    """Sixteen weights of ½: Σσ̃W = 8σ and x·W = 8, while the logit's deviation is 2σ."""
    model, layer, x = linear_case(torch.full((16,), 0.5))
    assert derived_ceiling(model, layer, x, 1.0, 2.0, formula) == pytest.approx(by_hand, rel=0.06)
    assert layer.deviation.eq(1).all() and layer.draws == 0 and model.training


@pytest.mark.parametrize(("second_weight", "kept"), [(0.5, True), (-0.499, False)])
def test_the_printed_ceiling_fails_where_the_logit_is_small(second_weight, kept):
    model, layer, x = linear_case(torch.tensor([0.5, second_weight] * 32))
    printed, corrected = (
        ceiling_trial(model, layer, x, x, 1.0, 2.0, f, 100) for f in ("printed", "corrected")
    )
    assert printed["measured"] == 1 if kept else printed["measured"] < printed["promised"] - 0.15
    assert corrected["measured"] == pytest.approx(corrected["promised"], abs=0.025)


@pytest.mark.parametrize("name", ["convnet", "spiking-convnet"])
def test_the_corrected_ceiling_holds_through_a_trained_network(name, tmp_path):
    run = tiny.train(tmp_path, model=name, defense="ctrw", width=0.25, epochs=12, learning_rate=0.1)
    model, x = run.load(), tiny.images()["x_train"]
    trial = ceiling_trial(model, model.layers.ctrw, x, x, 0.8, 2.0, "corrected", pairs=60)
    assert 1e-3 < trial["ceiling"] < 10
    assert trial["measured"] == pytest.approx(trial["promised"], abs=0.03)
