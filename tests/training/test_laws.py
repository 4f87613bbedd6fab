"""What holds for every listed model and defense. A new entry is tested by being listed."""

import pytest
import torch

import spikeproof
from spikeproof.nn.random import random_layers, seeded_draws
from spikeproof.training.checkpoint import TrainingState
from tests.training import tiny
from tests.training.cases import CASES, settings_of


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """The settings, the finished run, and the model that the loop itself held."""
    settings, held = settings_of(request.param), []

    def publish(state, *arguments, real=TrainingState.publish):
        held.append(state.model)
        real(state, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingState, "publish", publish)
        run = tiny.train(tmp_path_factory.mktemp("run"), **settings)
    return settings, run, held[-1].eval()


def test_training_moves_the_weights(case, tmp_path):
    settings, run, trained = case
    start = tiny.train(tmp_path, **settings, epochs=0).load()
    assert [line.epoch for line in run.metrics] == [1, 2]
    moved = [not torch.equal(a, b) for a, b in zip(start.parameters(), trained.parameters(), strict=True)]
    assert sum(moved) > len(moved) / 3


def test_loading_gives_the_same_logits(case):
    settings, run, trained = case
    loaded, x = spikeproof.load(run, seed=0), settings["data"]["x_test"]
    assert not loaded.training
    assert torch.equal(loaded(x), trained(x))


def test_a_killed_run_resumes_bit_for_bit(case, tmp_path):
    settings, run, _ = case
    with tiny.killed_at(5):
        tiny.train(tmp_path, **settings)
    assert tiny.weights(tiny.train(tmp_path, **settings)) == tiny.weights(run)


def test_no_state_is_kept_between_calls(case):
    settings, run, _ = case
    model, x = spikeproof.load(run), settings["data"]["x_test"]
    with torch.no_grad(), seeded_draws(model, 1, hold=True):
        first, _, third = model(x), model(x[:2].flip(-2)), model(x)
    assert torch.equal(first, third)


def test_it_can_be_audited(case):
    settings, run, _ = case
    x, y = settings["data"]["x_test"][::3], settings["data"]["y_test"][::3]
    model = spikeproof.load(run)
    result = spikeproof.audit(model, x, y, eps=0.1, attacks="fgsm")
    assert result.samples == len(y)
    if not random_layers(model):
        assert not result.randomized
        worst, labels = torch.as_tensor(result.adversarial.x), torch.as_tensor(result.adversarial.y)
        for reported, inputs, truth in ((result.clean, x, y), (result.robust, worst, labels)):
            assert reported.accuracy == (model(inputs).argmax(1) == truth).sum().item() / len(y)
