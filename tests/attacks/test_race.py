"""The audit's own search, on models whose worst inputs are known."""

import pytest
import torch
from torch import nn

from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.losses import margin
from spikeproof.attacks.race import race
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.nn import faster
from spikeproof.nn.gradients import ARCTAN, ASSG
from tests.attacks import bench
from tests.auditing.toys import EPS, Tricked, blobs, exactly_robust, linear, trained


def raced(model, x, y, threat, access=None, start=None, **settings):
    adapter = Adapter(model)
    target = Target(adapter, x, y, threat, access)
    with adapter.prepared(x):
        x_adv = race(target, x.clone(), y, threat, start, **settings)
    assert threat.contains(x_adv, x).all()
    return x_adv, target.trace


def test_it_breaks_all_that_can_be_broken_and_drops_most_runs_early():
    model, x, y = linear(10, samples=100)
    threat, exact = Threat("linf", 0.03), exactly_robust(model, x, y, 0.03)
    alone, _ = raced(model, x, y, threat, steps=12)
    together, trace = raced(model, x, y, threat, steps=12, rivals=9)
    assert (model(alone).argmax(1) == y).sum() > exact.sum()
    assert torch.equal(model(together).argmax(1) == y, exact)
    assert trace.backward < 9 * 12 * exact.sum() / 2


def test_the_first_run_aims_at_the_class_that_leads_at_its_start():
    model, x, y = linear(10, samples=100)
    threat = Threat("linf", 0.03)
    best, _ = raced(model, x, y, threat, Access(transfer=True), steps=12, rivals=9)
    again, _ = raced(model, x, y, threat, Access(transfer=True), x.lerp(best, 0.99), steps=4, rivals=1)
    assert (margin(model(again), y) > margin(model(best), y) - 1e-3).all()


def test_fresh_runs_are_not_dropped_for_trailing_a_good_start():
    model, (x, y), threat = trained(True), blobs(12, 1), Threat("linf", EPS)
    access = Access(Route(ARCTAN(6.0)), transfer=True)
    start, _ = raced(model, x, y, threat, access, steps=60)
    _, trace = raced(model, x, y, threat, access, start, steps=30, rivals=1, restarts=2)
    assert trace.backward > 2.5 * 30 * len(x)


@pytest.mark.parametrize("gradient", [ARCTAN(6.0), ASSG()], ids=str)
@pytest.mark.parametrize("threat", [Threat("linf", EPS), Threat("l2", 0.4)], ids=["linf", "l2"])
def test_the_batch_size_changes_nothing(gradient, threat):
    model, (x, y) = trained(True), blobs(12, 1)
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    settings = {"steps": 10, "rivals": 3, "restarts": 1}
    whole, _ = raced(model, x, y, threat, Access(Route(gradient)), **settings)
    sizes.clear()
    parts, _ = raced(model, x, y, threat, Access(Route(gradient), batch_size=12), **settings)
    assert max(sizes) == 12 and ((whole - parts).abs().flatten(1).amax(1) > 1e-4).sum() <= 1


def test_the_spike_gradient_sharpens_as_the_run_goes_on():
    model, (x, y), settings = trained(True), blobs(2, 1), []
    model.neuron.register_forward_pre_hook(lambda neuron, _: settings.append(neuron.gradient.setting))
    raced(model, x, y, Threat("linf", 1e-4), Access(Route(ARCTAN(9.0))), steps=16)
    assert settings == sorted(settings) and (settings[0], settings[-1]) == (4, 20.2)


def test_under_noise_a_lucky_draw_does_not_choose_the_input():
    model, x, y = linear(2, samples=40)
    noisy = Tricked(model, after=lambda logits: logits + 10 * torch.randn_like(logits))
    x_adv, _ = raced(noisy, x, y, Threat("linf", 0.03), Access(draws=1), steps=8, rivals=1)
    toward = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    torch.testing.assert_close(x_adv, (x + 0.03 * toward).clamp(0, 1))


class FastFormLies(nn.Module):
    """Under the faster form of its convolutions, every sample looks misclassified."""

    def __init__(self, model):
        super().__init__()
        self.model, self.conv = model, nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x):
        logits = self.model(x)
        if faster.faster_call(self.conv, torch.zeros(32, 16, 16, 16)) is None:
            return logits
        return logits + 100 * nn.functional.one_hot(logits.argmin(1), logits.shape[1])


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="The faster forms need MKL.")
@pytest.mark.parametrize("approximate", [False, True])
def test_no_attack_stops_on_what_fools_only_a_faster_form(approximate):
    model, x, threat = bench.linear(), bench.inputs(), Threat("linf", 1e-5)
    y = bench.labels(model, x)
    _, trace = raced(FastFormLies(model), x, y, threat, Access(approximate=approximate), steps=5)
    assert trace.backward == 5 * len(x) and trace.forward == (1 + approximate) * trace.backward
