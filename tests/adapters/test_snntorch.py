from functools import partial

import pytest
import torch

from spikeproof.errors import InputError
from tests.adapters.hand_made import OneStep
from tests.adapters.kit import LEAK, STEPS, Layers, adapted, assert_same_gradient, counts, through
from tests.adapters.laws import BY_STEP, Case, Laws, X

snntorch = pytest.importorskip("snntorch")
from snntorch import spikegen  # noqa: E402

leaky = partial(snntorch.Leaky, beta=LEAK, reset_mechanism="zero")


class OwnLoop(Layers):
    """As snnTorch's tutorials write it: the membranes are passed by hand, and two records come back."""

    def __init__(self):
        super().__init__()
        self.one, self.two = leaky(), leaky()

    def forward(self, x):
        first, second = self.one.init_leaky(), self.two.init_leaky()
        logits, membranes = [], []
        for _ in range(STEPS):
            spikes, first = self.one(self.first(x), first)
            spikes, second = self.two(self.second(spikes), second)
            logits.append(self.head(spikes))
            membranes.append(second)
        return torch.stack(logits), torch.stack(membranes)


CASES = {
    "hidden state": Case(lambda: OneStep(partial(leaky, init_hidden=True)), BY_STEP, True, ("bptr", "rga")),
    "own loop": Case(OwnLoop, {"output": 0}, True, ("bptr", "rga")),
}


class TestLaws(Laws):
    @pytest.fixture(params=CASES)
    def case(self, request):
        return CASES[request.param]


@pytest.mark.parametrize(
    "neuron",
    [
        partial(leaky, surrogate_disable=True),
        partial(snntorch.Synaptic, 0.5, 0.5),
        partial(leaky, graded_spikes_factor=2.0),
    ],
)
def test_other_neurons_are_swapped_too(neuron):
    with adapted(OneStep(partial(neuron, init_hidden=True)), **BY_STEP) as adapter:
        assert counts(adapter) == (2, 2, 0)
        assert not torch.equal(through(adapter, X, "sigmoid")[1], through(adapter, X, "triangle")[1])


def test_membranes_as_the_output_leave_no_layer_unreached():
    with adapted(OwnLoop(), output=1, reduce="max") as adapter:
        assert counts(adapter) == (2, 2, 0)
        assert through(adapter, X, "assg")[1].any()


def test_rate_coding_passes_a_gradient_straight_through():
    class Encoded(OwnLoop):
        def first(self, x):
            return super().first(spikegen.rate(x, num_steps=1)[0])

    with adapted(Encoded(), output=0) as adapter:
        assert not through(adapter, X, "assg")[1].any()
        assert through(adapter, X, "assg", straight=True)[1].any()


def test_a_neuron_may_be_called_by_keyword():
    class ByKeyword(OneStep):
        def forward(self, x):
            return self.head(self.two(input_=self.second(self.one(input_=self.first(x)))))

    neuron = partial(leaky, init_hidden=True)
    with adapted(ByKeyword(neuron), **BY_STEP) as keyword, adapted(OneStep(neuron), **BY_STEP) as plain:
        for rule in ("bptr", "rga"):
            assert_same_gradient(through(keyword, X, rule)[1], through(plain, X, rule)[1])
    with pytest.raises(InputError, match="--loop audit"), adapted(ByKeyword(neuron)):
        pass


def test_two_records_need_a_choice():
    with pytest.raises(InputError, match=r"0: a tensor \[3, 3, 5\]; 1: .*--output 0"), adapted(OwnLoop()):
        pass


def test_a_network_that_nobody_loops_over_is_refused_unless_one_step_is_meant():
    model = OneStep(partial(leaky, init_hidden=True))
    with pytest.raises(InputError, match="--loop audit"), adapted(model):
        pass
    with adapted(model, loop="model") as adapter:
        assert counts(adapter) == (2, 2, 0)
