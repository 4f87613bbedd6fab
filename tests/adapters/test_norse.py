import pytest
import torch
from torch import nn

import spikeproof
from tests.adapters.kit import LEAK, Layers, adapted, counts, library, through
from tests.adapters.laws import BY_STEP, WHOLE, Case, Laws, X

norse = library("norse.torch")


class Doubling(nn.Module):
    """Norse's box neuron takes in 1 − leak of its input."""

    def forward(self, x):
        return x / (1 - LEAK)


def boxes(**parameters):
    def box():
        return norse.LIFBoxCell(norse.LIFBoxParameters(torch.tensor(1 - LEAK), **parameters), dt=1.0)

    layers = Layers()
    first, second = (
        (layers.conv, layers.norm, Doubling(), box()),
        (nn.Flatten(), layers.hidden, Doubling(), box()),
    )
    return norse.SequentialState(*first, *second, layers.head).eval()


class TestLaws(Laws):
    @pytest.fixture
    def case(self):
        return Case(boxes, BY_STEP, rate_rules=("bptr", "rga"))


def sequence_network(method):
    parameters = norse.LIFParameters(v_th=torch.tensor(0.05), method=method)
    layers = Layers()
    first = norse.Lift(nn.Sequential(layers.conv, layers.norm)), norse.LIF(parameters)
    second = nn.Flatten(2), layers.hidden, norse.LIFRecurrent(16, 16, parameters)
    return norse.SequentialState(*first, *second, layers.head)


@pytest.mark.parametrize("method", ["super", "triangle", "heaviside"])
def test_sharpness_takes_effect_whatever_method_the_neurons_were_built_with(method):
    with adapted(sequence_network(method), **WHOLE) as adapter:
        assert counts(adapter) == (2, 2, 0)
        (first, blunt), (second, sharp) = through(adapter, X, "arctan:1"), through(adapter, X, "arctan:100")
    assert torch.equal(first, second) and blunt.any() and sharp.any() and not torch.allclose(blunt, sharp)


def test_a_surrogate_that_gives_nan_does_not_pass_for_robustness():
    model = boxes(method="circ", alpha=torch.nan)
    with adapted(model, **BY_STEP) as adapter:
        assert through(adapter, X)[1].isnan().any()
        labels = through(adapter, X)[0].argmax(1)
    own, swapped, sound = (
        spikeproof.audit(network, X, labels, 0.5, attacks=f"pgd(gradient={rule})", **BY_STEP)
        for network, rule in [(model, "model"), (model, "arctan"), (boxes(), "arctan")]
    )
    assert not own.trusted
    assert torch.equal(*(torch.as_tensor(result.adversarial.x) for result in (swapped, sound)))


def test_the_poisson_encoder_passes_a_gradient_straight_through():
    model = norse.SequentialState(norse.PoissonEncoder(4, f_max=1000), sequence_network("super"))

    class First(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x):
            return self.inner(x)[0]

    with adapted(First()) as adapter:
        assert not through(adapter, X, "assg")[1].any()
        assert through(adapter, X, "assg", straight=True)[1].any()
