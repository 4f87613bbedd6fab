import math
from functools import partial

import pytest
import torch
from torch import nn

from spikeproof.errors import InputError
from spikeproof.nn.surrogates import arctan
from tests.adapters.hand_made import OneStep, Sequence
from tests.adapters.kit import (
    LEAK,
    STEPS,
    Layers,
    adapted,
    assert_same_gradient,
    counts,
    gradient_of,
    through,
)
from tests.adapters.laws import Case, Laws, X

sinabs = pytest.importorskip("sinabs")
from sinabs import activation, layers  # noqa: E402

SAMPLES_FIRST = {"layout": "NT", "steps": STEPS}
lif = partial(
    layers.LIF,
    tau_mem=-1 / math.log(LEAK),
    norm_input=False,
    spike_fn=activation.SingleSpike,
    reset_fn=activation.MembraneReset(),
)


class TestLaws(Laws):
    @pytest.fixture
    def case(self):
        return Case(lambda: Sequence(lif), SAMPLES_FIRST, True, ("bptr", "rga"))


class CountingByHand(Layers):
    """Integrate and fire, with as many spikes as there are thresholds below the membrane."""

    def fire(self, currents):
        membrane, counts = 0, []
        for current in currents:
            membrane = membrane + current
            distances = torch.stack([membrane.detach() - edge for edge in range(1, 20)])
            slope = arctan(distances.abs().topk(8, 0, largest=False).values, 3.0).sum(0)
            counts.append((distances >= 0).sum(0) + slope * (membrane - membrane.detach()))
            membrane = membrane - counts[-1]
        return torch.stack(counts)

    def forward(self, x):
        return self.head(self.fire(self.second(self.fire([self.first(x)] * STEPS)))).mean(0)


def test_each_of_several_spikes_in_a_step_has_a_threshold_of_its_own():
    reference = CountingByHand()
    assert reference.fire([reference.first(X)]).max() > 1
    with adapted(Sequence(layers.IAF), **SAMPLES_FIRST) as adapter:
        assert counts(adapter) == (2, 2, 0)
        found = through(adapter, X, "arctan:3")
    expected = gradient_of(reference, X)
    torch.testing.assert_close(found[0], expected[0])
    assert_same_gradient(found[1], expected[1])


@pytest.mark.parametrize("size", [{"num_timesteps": STEPS}, {"batch_size": 4}])
def test_a_converted_network_passes_its_gradient_through_silent_sum_pools(size):
    def converted(pool, scale):
        parts = Layers()
        parts.conv.weight.data *= 3
        with torch.no_grad():
            head = nn.Linear(16, 5)
            head.weight.copy_(parts.head.weight * scale), head.bias.copy_(parts.head.bias)
        return sinabs.from_model(nn.Sequential(parts.conv, nn.ReLU(), pool, nn.Flatten(), head), **size)

    found = []
    for model in (converted(layers.SumPool2d(2), 1), converted(nn.AvgPool2d(2), 4)):
        with adapted(model, layout="N*T", steps=STEPS) as adapter:
            assert counts(adapter) == (1, 1, 0)
            found.append(through(adapter, X[:4], "arctan")[1])
    assert_same_gradient(*found)


@pytest.mark.parametrize(
    ("network", "options"), [(OneStep, {}), (Sequence, {"layout": "TN", "steps": STEPS})]
)
def test_a_missing_or_misplaced_time_axis_is_refused_although_the_library_would_run(network, options):
    with pytest.raises(InputError, match="--layout NT"), adapted(network(lif), **options):
        pass


@pytest.mark.parametrize("size", [1, 4])
def test_a_squeeze_layer_gets_the_batch_size_that_it_unfolds_by(size):
    torch.manual_seed(0)
    linear, x = nn.Linear(4, 2), torch.poisson(torch.ones(8, 5, 4))
    with adapted(nn.Sequential(linear, layers.IAFSqueeze(batch_size=size)), x, layout="N*T") as adapter:
        assert adapter.fixed_batch == size
        assert torch.equal(adapter.logits(x), layers.IAF()(linear(x)).mean(1))
