"""BPTR and RGA on neurons whose constants must be measured. Our own neuron gives the expected gradient."""

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.errors import InputError
from spikeproof.nn import LIF
from tests.adapters.hand_made import SPIKES, OneStep, Stateful, bound_at_import
from tests.adapters.kit import (
    STEPS,
    Unrolled,
    WithOurNeurons,
    adapted,
    assert_same_gradient,
    images,
    through,
)

X = images(6, seed=3)


def assert_like(ours, adapter):
    with adapted(ours) as expected:
        for rule in ("bptr", "rga"):
            found, wanted = through(adapter, X, rule), through(expected, X, rule)
            torch.testing.assert_close(found[0], wanted[0])
            assert_same_gradient(found[1], wanted[1])


def ours(**settings):
    model = WithOurNeurons()
    model.one, model.two = LIF(**settings), LIF(**settings)
    return model


@pytest.mark.parametrize("spike", ["global threshold", "new style", "idiom", "comparison", "where"])
def test_a_neuron_written_inline_gets_the_gradient_of_our_own(spike):
    with adapted(Unrolled(SPIKES[spike])) as adapter:
        assert_like(WithOurNeurons(), adapter)


def test_so_does_one_that_keeps_its_state_between_calls():
    with adapted(OneStep(Stateful), loop="audit", steps=STEPS) as adapter:
        assert_like(WithOurNeurons(), adapter)


class Subtracting(Unrolled):
    """The threshold is 0.6, and the spike sees the membrane as a share of it."""

    def __init__(self):
        super().__init__()
        self.leak = nn.Parameter(torch.tensor(0.75))

    def step(self, carried, current):
        membrane = self.leak * carried + current
        spikes = bound_at_import(membrane / 0.6)
        return spikes, membrane - 0.6 * spikes


def test_a_soft_reset_a_scaled_threshold_and_a_leak_that_is_being_learnt_are_measured():
    with adapted(model := Subtracting()) as adapter:
        assert_like(ours(tau=4.0, threshold=0.6), adapter)
        model.leak.fill_(0.5)
        assert_like(ours(tau=2.0, threshold=0.6), adapter)


def test_an_audit_takes_these_rules_too():
    model = Unrolled(bound_at_import)
    found, wanted = (
        spikeproof.audit(each, X, model(X).argmax(1), 0.1, attacks="fgsm(gradient=rga)", level="quick")
        for each in (model, WithOurNeurons())
    )
    assert found.attacks[0].name == wanted.attacks[0].name
    assert found.attacks[0].accuracy == wanted.attacks[0].accuracy


class Quadratic(Unrolled):
    def step(self, carried, current):
        return super().step(carried * carried, current)


class Inhibiting(Unrolled):
    def step(self, carried, current):
        spikes, membrane = super().step(carried, current)
        return spikes, membrane - 0.3 * spikes.detach().roll(1, 1)


class NeverReset(Unrolled):
    def step(self, carried, current):
        membrane = 0.5 * carried + current
        return self.fire(membrane), membrane


@pytest.mark.parametrize(
    ("build", "reason"), [(Quadratic, "not a leak"), (Inhibiting, "not a leak"), (NeverReset, "no reset")]
)
def test_any_other_neuron_is_refused_before_the_audit_begins(build, reason):
    model = build(bound_at_import)
    with pytest.raises(InputError, match=f"{reason}.*Use a surrogate"):
        spikeproof.audit(model, X, model(X).argmax(1), 0.1, attacks="fgsm(gradient=rga)")
