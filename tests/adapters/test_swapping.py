"""`swap_gradient` on models that their user calls."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from spikeproof.errors import InputError
from spikeproof.nn import swap_gradient
from tests.adapters.hand_made import (
    SPIKES,
    Applying,
    OneStep,
    Sequence,
    Stateful,
    WholeNeuron,
    bound_at_import,
)
from tests.adapters.kit import (
    LEAK,
    STEPS,
    Unrolled,
    WithOurNeurons,
    assert_same_gradient,
    gradient_of,
    images,
    library,
)

X = images(4, seed=3)


def stepped(model):
    return lambda x: sum(model(x) for _ in range(STEPS)) / STEPS


def spikingjelly(step_mode):
    neuron = library("spikingjelly.activation_based.neuron")
    lif = partial(neuron.LIFNode, tau=2.0, decay_input=False, step_mode=step_mode)
    if step_mode == "s":
        return (model := OneStep(lif)), stepped(model), False
    return (model := Sequence(lif)), lambda x: model(x.repeat(STEPS, 1, 1, 1, 1)).mean(0), False


def snntorch():
    leaky = partial(library("snntorch").Leaky, LEAK, reset_mechanism="zero", init_hidden=True)
    return (model := OneStep(leaky)), stepped(model), True


def norse():
    from tests.adapters.test_norse import boxes

    def forward(x):
        state, total = None, 0
        for _ in range(STEPS):
            logits, state = model(x, state)
            total = total + logits
        return total / STEPS

    library("norse.torch")
    return (model := boxes()), forward, False


CASES = {
    "SpikingJelly by steps": partial(spikingjelly, "s"),
    "SpikingJelly at once": partial(spikingjelly, "m"),
    "snnTorch": snntorch,
    "Norse": norse,
    "hand-made by steps": lambda: ((model := OneStep(Stateful)), stepped(model), False),
    "idiom": lambda: ((model := Unrolled(SPIKES["idiom"])), model, False),
    "comparison": lambda: ((model := Unrolled(SPIKES["comparison"])), model, False),
}


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_becomes_that_of_the_unrolled_network(case):
    model, forward, detached = CASES[case]()
    expected = gradient_of(Unrolled(detach_reset=detached), X)
    with swap_gradient(model, "arctan:3"):
        logits, gradient = gradient_of(forward, X)
    torch.testing.assert_close(logits, expected[0])
    assert_same_gradient(gradient, expected[1])


def test_training_gets_the_weights_gradients_and_moves_the_statistics_once():
    model, expected = Unrolled(bound_at_import).train(), Unrolled().train()
    generator = torch.get_rng_state()
    with swap_gradient(model, "arctan:3"):
        model(X).square().sum().backward()
        twin = copy.deepcopy(model)
    expected(X).square().sum().backward()
    assert_same_gradient(model.conv.weight.grad, expected.conv.weight.grad)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert torch.equal(generator, torch.get_rng_state()) and not model._forward_pre_hooks
    for each in (model, twin):
        assert torch.equal(gradient_of(each.eval(), X)[1], gradient_of(copy.deepcopy(model), X)[1])


class FiresFirst(Stateful):
    """Its spike comes from the membrane that the last call left."""

    def forward(self, current):
        before = self.membrane + torch.zeros_like(current)
        spikes = self.fire(before)
        self.membrane = LEAK * before * (1 - spikes) + 2 * current
        return spikes


def test_a_spike_that_depends_only_on_earlier_calls_is_swapped():
    def gradient(fire, rule):
        model = nn.Sequential(nn.Flatten(), neuron := FiresFirst())
        neuron.fire = fire
        with swap_gradient(model, rule):
            return gradient_of(stepped(model), X)[1]

    assert_same_gradient(gradient(bound_at_import, "arctan:3"), gradient(SPIKES["new style"], "arctan:3"))


def test_a_lone_neuron_of_a_library_is_swapped():
    neuron, current = library("snntorch").Leaky(0.9), torch.tensor([[0.75, 1.5]], requires_grad=True)
    with swap_gradient(neuron, "triangle:1"):
        neuron(current)[0].sum().backward()
    assert current.grad.tolist() == [[0.75, 0.5]]


@pytest.mark.parametrize("rule", ["pdsg", "assg", "bptr", "rga"])
def test_other_rules_agree_with_our_own_neurons(rule):
    gradients = []
    for model in (Unrolled(bound_at_import), WithOurNeurons()):
        with swap_gradient(model, rule):
            gradients.append(gradient_of(model, X)[1])
    assert_same_gradient(*gradients)


class OverTime(Sequence):
    def forward(self, x):
        return super().forward(x.repeat(STEPS, 1, 1, 1, 1)).mean(0)


@pytest.mark.parametrize(
    ("model", "rule", "message"),
    [
        (Unrolled(torch.tanh), "arctan", "found no spike"),
        (
            OverTime(lambda: Applying(WholeNeuron.apply)),
            "arctan",
            "cannot reach",
        ),
        (OneStep(Stateful), "bptr", "all of a neuron's steps"),
    ],
)
def test_what_cannot_be_swapped_raises(model, rule, message):
    with pytest.raises(InputError, match=message), swap_gradient(model, rule):
        gradient_of(model, X)
    assert not model._forward_hooks


def test_more_steps_than_were_rehearsed_raise():
    steps = [2]
    model = nn.Sequential(
        nn.Flatten(), Applying(lambda x: sum(bound_at_import(k * x) for k in range(1, 1 + steps[0])))
    )
    with pytest.raises(InputError, match="spiked more often"), swap_gradient(model, "arctan"):
        gradient_of(model, X)
        steps[0] = 3
        gradient_of(model, X)
