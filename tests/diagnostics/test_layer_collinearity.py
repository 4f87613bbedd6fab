import pytest
import torch

import spikeproof
from spikeproof.defenses.base import cross_entropy
from spikeproof.diagnostics.collinearity import gtc, network_weights, step_components
from spikeproof.diagnostics.layer_collinearity import measure_collinearity, spike_components
from spikeproof.diagnostics.step_views import input_components, step_views
from spikeproof.nn.backend import reference_kernels
from tests.diagnostics.networks import TinySpiking, tiny_batch


@pytest.fixture(autouse=True)
def plain_pytorch():
    with reference_kernels():
        yield


def convnet_case(**settings):
    model = spikeproof.build("spiking-convnet", shape=(1, 8, 8), classes=3, width=0.125, **settings)
    x = torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        model.train()(x)
    return model.eval(), x, torch.arange(6) % 3


@pytest.mark.parametrize("split", [step_components, spike_components])
@pytest.mark.parametrize("per_step_loss", [True, False])
def test_the_components_sum_to_the_gradient(split, per_step_loss):
    model, (x, y) = TinySpiking(), tiny_batch()
    weights = network_weights(model)
    whole = torch.autograd.grad(cross_entropy(model.step_logits(x), y, per_step_loss), [*weights.values()])
    for component, gradient in zip(split(model, x, y, per_step_loss).values(), whole, strict=True):
        assert gradient.any()
        torch.testing.assert_close(component.sum(0), gradient.flatten())


@pytest.mark.parametrize("detached", [True, False])
def test_the_two_splits_agree_exactly_when_the_membrane_is_detached(detached):
    model, x, y = convnet_case(neuron={"tau": 3.0, "detach_membrane": detached})
    by_logits, by_spikes = step_components(model, x, y), spike_components(model, x, y)
    first = next(iter(by_logits))
    assert by_logits[first].abs().max() > 1e-4
    assert all(torch.allclose(by_logits[k], by_spikes[k], atol=1e-6) for k in by_logits) == detached


def test_a_term_of_equation_10_runs_back_through_its_own_layers_earlier_steps():
    model, (x, y) = TinySpiking(), tiny_batch()
    spikes = model.lower(2 * model.first(x).expand(3, -1, -1))
    logits = model.head(model.upper(2 * model.second(spikes)) + spikes)
    (slope,) = torch.autograd.grad(cross_entropy(logits, y), spikes)
    (last_term,) = torch.autograd.grad(spikes[2], model.first.weight, slope[2])
    torch.testing.assert_close(spike_components(model, x, y)["first.weight"][2], last_term.flatten())


def test_identical_steps_are_collinear_in_every_layer():
    model, x, y = convnet_case(neuron={"tau": 1.0, "threshold": 0.5})
    found = measure_collinearity(model, [(x, y)], True, seed=0)
    for split in (found.by_logits, found.by_spikes):
        assert list(split.layers)[:2] == ["stem.0.conv", "stem.0.norm"]
        assert [split.gtc, *split.layers.values(), *split.cosines[0]] == pytest.approx([1] * 12, abs=1e-5)


def test_a_layer_without_a_gradient_has_no_figure():
    model = TinySpiking()
    model.second.bias.data -= 100
    layers = measure_collinearity(model, [tiny_batch()], True, seed=0).by_logits.layers
    assert layers["second"] is None and layers["first"] > 0


def test_the_overall_figure_is_the_one_that_training_computes():
    model, (x, y) = TinySpiking().eval(), tiny_batch(6)
    batches = [(x[:3], y[:3]), (x[3:], y[3:])]
    found = measure_collinearity(model, batches, True, seed=0).by_logits.gtc
    assert found == pytest.approx(gtc(model, batches)) and found < 0.99


def test_a_random_encoders_two_passes_see_one_draw():
    model, x, y = convnet_case(encoder="rate", neuron={"detach_membrane": True})
    found = measure_collinearity(model, [(x, y)], True, seed=0)
    assert found.by_spikes.gtc == pytest.approx(found.by_logits.gtc, abs=1e-5)


def test_the_inputs_components_sum_to_each_samples_own_gradient():
    model, x, y = convnet_case()
    alone = x[:1].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(model.step_logits(alone), y[:1]), alone)
    torch.testing.assert_close(input_components(model, x, y, True).sum(0)[:1], gradient)


def test_figure_4_shows_what_the_first_layer_gets():
    model, x, y = convnet_case(encoder="rate")
    views = step_views(model, x, y, True, seed=0)
    assert views.inputs.shape == views.gradients.shape == (6, 4, 1, 8, 8)
    assert set(views.inputs.flat) == {0, 1}
