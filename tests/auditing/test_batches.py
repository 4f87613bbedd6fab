"""A figure is trusted only if it is the same at every batch size and place that the audit uses."""

import pytest
import torch
from torch import nn

import spikeproof
from spikeproof import seeds
from spikeproof.adapters import adapter_for
from spikeproof.auditing.checks.batches import check_batches
from tests.adapters.hand_made import SPIKES
from tests.adapters.kit import (
    STEPS,
    Layers,
    Unrolled,
    adapted,
    assert_same_gradient,
    counts,
    gradient_of,
    images,
    through,
)
from tests.auditing.toys import EPS, Tricked, blobs, check, exactly_robust, linear, trained

X, Y = blobs(20, 1)
X[:, 0, 0, 0] = 1


def batch_check(model, x=X, randomized=False):
    adapter = adapter_for(model)
    with adapter.prepared(x[:3], len(x)):
        return check_batches(adapter, x, len(x), randomized, True)


def places(z):
    return torch.arange(len(z))[:, None]


def noisy(z):
    return z + 0.05 * torch.randn_like(z)


DEPENDENCES = {
    "on earlier samples": {"after": lambda z: z + 0.1 * z.cumsum(0)},
    "on later samples": {"after": lambda z: z + 0.1 * z.flip(0).cumsum(0).flip(0)},
    "on the sample two places before": {"after": lambda z: z + (places(z) >= 2) * z.roll(2, 0)},
    "of one late place on another": {"after": lambda z: z + (places(z) == 19) * z.roll(1, 0)},
    "on a maximum that all samples share": {"before": lambda x: x / x.max()},
    "in large batches only": {"after": lambda z: z - z.mean(0) * (len(z) > 5)},
    "on the size": {"before": lambda x: x * len(x) / (len(x) + 1)},
    "at one size": {"after": lambda z: z.flip(1) if len(z) == 13 else z},
    "for a lone sample": {"after": lambda z: z.flip(1) if len(z) == 1 else z},
    "on the place": {"after": lambda z: z + (places(z) == 17) * torch.arange(4)},
}


@pytest.mark.parametrize("name", DEPENDENCES)
def test_any_dependence_on_the_batch_shows(name):
    found = batch_check(Tricked(trained(), **DEPENDENCES[name]))
    assert found.in_doubt and "--layout TN" in found.remedy


def test_noise_neither_hides_a_dependence_on_the_size_nor_passes_for_one():
    assert batch_check(Tricked(trained(), after=noisy), randomized=True).passed
    model = Tricked(trained(), after=lambda z: noisy(z.flip(1) if len(z) == 13 else z))
    assert "batch of 13" in batch_check(model, randomized=True).detail


def test_a_spike_that_rounding_flips_is_no_dependence():
    class Rounding(nn.Module):
        """The first sample's first membrane lies on the threshold, and odd batches round it down."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4))

        def forward(self, x):
            return SPIKES["idiom"](2 * x @ self.weight * (1 - 1e-7 * (len(x) % 2)))

    x = torch.rand(8, 4, generator=seeds.generator(0))
    x[0, 0], model = 0.5, Rounding()
    assert not torch.equal(model(x[:2])[0], model(x[:3])[0])
    assert batch_check(model, x).passed and torch.equal(model.weight, torch.eye(4))


def test_a_recurrent_layer_that_takes_the_batch_for_time_is_not_trusted():
    with seeds.global_seed(0):
        model = Tricked(nn.RNN(36, 4), before=nn.Flatten(), after=lambda returned: returned[0])
    result = spikeproof.audit(model, X, model(X).argmax(1), eps=0, attacks="fgsm")
    assert check(result, "batch-companions").in_doubt and not result.trusted


@pytest.mark.parametrize(
    "trick",
    [
        {"before": lambda x: x.view(12, -1)},
        {"after": lambda z: z + torch.zeros(37, 2)},
        {"before": lambda x: x.view(1, -1)},
        {"after": torch.squeeze},
    ],
    ids=["batches of 12", "batches of 37", "one at a time", "squeezed"],
)
def test_a_model_that_takes_only_some_batch_sizes_gets_its_exact_figure(trick):
    model, x, y = linear(2, samples=17)
    result = spikeproof.audit(Tricked(model, **trick), x, y, eps=0.02, attacks="fgsm", batch_size=16)
    assert result.clean.accuracy == 1 and check(result, "batch-companions").passed
    assert 0 < result.robust.accuracy == int(exactly_robust(model, x, y, 0.02).sum()) / 17 < 1


class Folding(Layers):
    """Unfolds [N·T, ...] with a batch size of its own. Most other sizes run too, as another network."""

    def __init__(self, batch):
        super().__init__()
        self.rows, self.neuron = batch, Unrolled(SPIKES["bound at import"]).step

    def fire(self, currents):
        membrane, spikes = 0, []
        for current in currents.view(self.rows, -1, *currents.shape[1:]).unbind(1):
            fired, membrane = self.neuron(membrane, current)
            spikes.append(fired)
        return torch.stack(spikes, 1).flatten(0, 1)

    def forward(self, x):
        return self.head(self.fire(self.second(self.fire(self.first(x)))))


@pytest.mark.parametrize("batch", [STEPS, 6])
def test_neurons_with_a_fixed_batch_size_give_the_gradient_of_the_unrolled_network(batch):
    expected = gradient_of(Unrolled(), images(2))
    with adapted(Folding(batch), layout="N*T", steps=STEPS) as adapter:
        logits, gradient = through(adapter, images(2), "arctan:3")
        assert counts(adapter) == (2, 2, 0) and f"only batches of {batch}" in " ".join(adapter.notes)
    torch.testing.assert_close(logits, expected[0])
    assert_same_gradient(gradient, expected[1])


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda z: z[:, :3] if len(z) == 5 else z, "3 outputs for each sample in a batch of 5"),
        (lambda z: z[:10], r"For 16 samples the model gave \[10, 4\]"),
        (lambda z: z[None] if len(z) == 9 else z, r"For 9 samples the model gave \[1, 36\]"),
        (lambda z: z @ z.T, r"returns \[2, 2\] and \[3, 3\]|outputs for each"),
        (lambda z: z + torch.zeros(8, 4)[: len(z)], r"failed on a batch of shape \[\d+, .*--batch-size"),
    ],
)
def test_an_output_that_changes_shape_with_the_batch_is_refused(after, message):
    with pytest.raises(spikeproof.InputError, match=message):
        spikeproof.audit(Tricked(trained(), after=after), X, Y, eps=EPS, attacks="fgsm")
