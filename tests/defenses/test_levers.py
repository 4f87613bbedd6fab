"""The defenses that the robust recipe's ablation tries."""

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Step
from spikeproof.defenses.clearance import Clearance
from spikeproof.defenses.distill import Distill
from spikeproof.defenses.dither import DitheredLIF
from spikeproof.defenses.ema import WeightAveraging
from spikeproof.defenses.rounding import NoisyRate
from spikeproof.nn import LIF
from spikeproof.nn.random import seeded_draws
from spikeproof.seeds import global_seed
from tests.nn.comparing import (
    assert_kernel_matches,
    assert_matches_reference,
    block,
    noise,
    operators_run,
    sequence,
)
from tests.training import tiny


class Neurons(nn.Module):
    """Each input is the constant current of one neuron without leak, and its spikes are the logits."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.gain, self.neuron = steps, nn.Parameter(torch.ones(())), LIF(None, initial=0.5)

    def step_logits(self, x):
        return self.neuron((self.gain * x).expand(self.steps, -1, -1))

    def forward(self, x):
        return self.step_logits(x).mean(0)


def step_on(model, x=((0.0,),), **fields):
    x = torch.tensor(x)
    return Step(
        model, x, x, torch.zeros(len(x), dtype=torch.long), Threat("linf", 0), torch.Generator(), **fields
    )


def test_rounding_noise_is_as_large_as_the_rounding_and_absent_at_inference():
    layer, x = NoisyRate(4), torch.full((20_000,), 0.5)
    with global_seed(0):
        added = layer(x) - x
    assert 0.124 < added.abs().max() <= 0.125
    assert added.std().item() == pytest.approx(0.25 / 12**0.5, rel=0.02)
    assert layer.eval()(torch.tensor([-1, 0.3, 2])).tolist() == pytest.approx([0, 0.3, 1])


def test_dither_makes_the_rate_unbiased():
    plain, currents = LIF(None, initial=0.5), torch.full((4, 100, 200), 0.3)
    assert plain(currents).mean() == 0.25
    assert DitheredLIF(plain, 1.0)(currents).mean().item() == pytest.approx(0.3, abs=0.003)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_kernel_and_the_reference_dither_alike(layout):
    layer = DitheredLIF(LIF(None, initial=0.5), 1.0)
    currents = noise(6, 5, 3, 4).contiguous(memory_format=layout).unflatten(0, (3, 2))
    with seeded_draws(layer, 0, hold=True):
        assert_kernel_matches(layer, currents)
        assert torch.equal(layer.trace(currents).spikes, layer(currents))


def test_a_dithered_block_stays_one_kernel():
    model = block(neuron=DitheredLIF(LIF(None, initial=0.5), 1.0))
    assert_matches_reference(model, sequence())
    assert_matches_reference(model, sequence(1), 3)
    assert "aten::avg_pool2d" not in operators_run(model, sequence())


def test_clearance_counts_how_near_each_membrane_is():
    # The membranes are 0.95, 1.025 and 0.5.
    step = step_on(Neurons(1), [[0.45, 0.525, 0.0]])
    assert Clearance(weight=3).loss(step, torch.zeros(())).item() == pytest.approx(0.5 + 0.75, abs=1e-5)


def test_distill_pulls_toward_the_twin_of_the_starting_weights_also_after_a_resume():
    model, memory = Neurons(4), {}
    Distill().craft(step_on(model, [[0.3, 0.9]], memory=memory))
    model.gain.data.fill_(2)
    teacher, student = torch.tensor([0.3, 0.9]).softmax(0), torch.tensor([0.5, 1.0]).softmax(0)
    found = Distill(weight=2).loss(step_on(model, [[0.3, 0.9]], memory=memory), torch.zeros(()))
    assert found.item() == pytest.approx(2 * (teacher * (teacher / student).log()).sum().item(), abs=1e-6)


@torch.no_grad()
def test_the_average_replaces_the_weights_at_the_last_step_only():
    model, memory, seen = Neurons(1), {}, []
    for number, weight in enumerate([2, 4, 7, 9]):
        model.gain.fill_(weight)
        WeightAveraging(horizon=0.5).after_update(step_on(model, progress=number / 4, count=4, memory=memory))
        seen.append(model.gain.item())
    assert seen == [2, 4, 7, 7]  # The average goes 2, 3, 5, 7.


def test_a_share_of_the_starting_weights_is_mixed_in_at_the_end_of_a_resumed_run(tmp_path):
    first = tiny.train(tmp_path / "first", epochs=1)
    settings = {"init": first, "defense": "ema", "epochs": 1}
    plain = tiny.train(tmp_path / "plain", **settings)
    with tiny.killed_at(2):
        tiny.train(tmp_path / "mixed", **settings, ema={"start": 0.3})
    mixed = tiny.train(tmp_path / "mixed", **settings, ema={"start": 0.3})
    before, after, found = (run.load().state_dict() for run in (first, plain, mixed))
    for name in (name for name in found if found[name].is_floating_point()):
        torch.testing.assert_close(found[name], 0.3 * before[name] + 0.7 * after[name])
    assert tiny.weights(plain) != tiny.weights(mixed)


@pytest.mark.parametrize(
    ("model", "defense"), [("spiking-convnet", "rounding"), ("convnet", "distill"), ("convnet", "clearance")]
)
def test_the_wrong_kind_of_network_is_refused(model, defense, tmp_path):
    with pytest.raises(spikeproof.InputError, match=defense):
        tiny.train(tmp_path, model=model, defense=defense)


@pytest.mark.parametrize("defense", ["at,clearance", "dlif", "dither"])
def test_recomputing_changes_no_weight(defense, tmp_path):
    runs = [tiny.train(tmp_path / str(flag), defense=defense, recompute=flag) for flag in (False, True)]
    assert tiny.weights(runs[0]) == tiny.weights(runs[1])
