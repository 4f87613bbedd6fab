"""Each spiking defense against its defining equation, on a case worked by hand."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import spikeproof
from spikeproof.attacks.threat import Threat
from spikeproof.defenses import dlif, feel, hire, hosnn, rat, sr, stog
from spikeproof.defenses.at import AdversarialTraining
from spikeproof.defenses.base import Step
from spikeproof.models.classifier import Classifier, PerStep
from spikeproof.models.spiking_wrn import Mixture
from spikeproof.nn import LIF
from spikeproof.nn.encoders import DirectEncoder, FrameEncoder
from spikeproof.runs.recipe import Recipe
from spikeproof.training.update import Updater
from tests.training import tiny


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows), bias=False)
    layer.weight.data = tensor(rows, dtype=torch.float32)
    return layer


def one_neuron(steps=2, **neuron):
    """The pixel is the neuron's current, and the logits are (spike, 0)."""
    layers = {
        "encoder": DirectEncoder(steps),
        "stem": LIF(**neuron),
        "head": PerStep(nn.Flatten(), linear([1], [0])),
    }
    return Classifier(layers, (1, 1, 1), 2)


def pixels(*values):
    return tensor(values).view(-1, 1, 1, 1)


def step_on(model, x, y=0, **fields):
    labels = torch.full((len(x),), y)
    return Step(model, x, x, labels, Threat("linf", 0.2), torch.Generator().manual_seed(0), **fields)


def update(step, *defenses, **recipe):
    """The loss of one real update, which by default leaves the network's weights as they are."""
    return float(Updater(Recipe(**{"learning_rate": 0, **recipe}), step.model, list(defenses))(step))


def softplus(value):
    return math.log1p(math.exp(value))


def test_dlif_scales_each_steps_current():
    neuron = dlif.DynamicLIF(LIF(tau=100, reset="hard"), (3,))
    neuron.gains.data = tensor([1.0, 2, 0.5])
    trace = neuron.trace(tensor([0.4, 0.4, 0.4]).view(3, 1))
    assert_close(trace.membranes.flatten(), tensor([0.4, 0.396 + 0.8, 0.2]))
    assert trace.spikes.flatten().tolist() == [0, 1, 0]


def test_mppd_leaks_without_reset_and_pulls_only_the_perturbed_current():
    clean, perturbed = tensor([3.0, 1], requires_grad=True), tensor([1.0, 0], requires_grad=True)
    distance = dlif.membrane_perturbation(clean, perturbed, 0.5)
    distance.backward()
    assert distance.item() == 4 and clean.grad is None  # e = 2, 2
    assert perturbed.grad.tolist() == [-3, -2]


@pytest.mark.parametrize("before", [[], [AdversarialTraining(eps=0, clean_weight=0)]])
def test_dlif_loss_mixes_both_batches_and_takes_currents_before_the_gain(before):
    model, defense = one_neuron(tau=2), dlif.Dlif(mppd=3)
    defense.modify(model)
    model.layers.stem.gains.data.fill_(2)
    step = replace(step_on(model, pixels(0.9)), x=pixels(0.1))  # always spikes; never does
    expected = 0.5 * softplus(-1) + 0.5 * softplus(0) + 3 * (0.8**2 + 1.2**2) / 2
    assert update(step, *before, defense) == pytest.approx(expected)


def test_dlif_adds_noise_only_to_a_batch_that_nothing_has_perturbed():
    step = step_on(one_neuron(), torch.zeros(5000, 1, 1, 1))
    assert float(dlif.Dlif().craft(replace(step, x=step.x.clone())).std()) == pytest.approx(8 / 255, rel=0.03)
    assert (dlif.Dlif().craft(replace(step, x=step.x + 0.25)) == 0.25).all()
    assert update(step, dlif.Dlif(noise=0)) == pytest.approx(softplus(0))


def test_feel_keeps_the_frequencies_within_each_steps_radius():
    angle = torch.arange(8) * 2 * math.pi / 8
    slow, fast = 0.2 * angle.cos(), 0.1 * (3 * angle).cos()
    image = (0.5 + slow + fast).expand(3, 1, 1, 8, 8)
    coded = feel.FrequencyEncoder(8, 8, [(4, 4), (2, 2), (1, 1)])(image)[:, 0, 0, 0]
    # A radius of 1 keeps frequencies −1 and 0: half of the cosine, as a complex wave.
    assert_close(coded, torch.stack([0.5 + slow + fast, 0.5 + slow, (0.5 + 0.1 * (-1j * angle).exp()).abs()]))


def test_feel_has_the_authors_radii_at_32_pixels():
    assert feel.default_radii(32, 8) == [16, 14, 12, 10, 8, 6, 4, 2]
    assert feel.default_radii(7, 2) == [4, 4] and feel.default_radii(32, 16)[-1] == 1


def test_feel_gives_black_pixels_their_true_gradient():
    x = tiny.images(28)["x_train"].clone().requires_grad_()
    feel.FrequencyEncoder(28, 28, [(14, 14), (7, 7)])(x.expand(2, *x.shape))[0].sum().backward()
    assert (x == 0).any() and (x.grad == 1).all()


def test_feel_leaks_by_neuron_and_step():
    neuron = feel.EvolvingLIF(LIF(tau=None, reset="hard"), (3, 2))
    assert (neuron.leaks == 1).all()
    neuron.leaks.data = tensor([[9, 9], [0.5, 1.5], [0.25, 9]])
    membranes = neuron.trace(torch.full((3, 1, 2), 0.5)).membranes[:, 0]
    assert membranes.tolist() == [[0.5, 0.5], [0.75, 1.25], [0.6875, 0.5]]


def homeostatic(synapse_tau=3.0):
    neuron = hosnn.HomeostaticLIF(LIF(tau=5, reset="hard"), (3, 1), 0.5, synapse_tau)
    neuron.signature = tensor([[0.2], [2.0], [0.0]])
    return neuron


def test_hosnn_moves_its_threshold_and_filters_its_spikes():
    currents = tensor([1.2, 0.2, 0.9]).view(3, 1, 1)
    trace = homeostatic().trace(currents)
    assert_close(trace.membranes.flatten(), tensor([1.2, 1.16, 0.9]))
    assert_close((trace.membranes - trace.distances).flatten(), tensor([1.5, 1.08, 1.53]))
    assert_close(homeostatic()(currents).flatten(), tensor([0, 1 / 3, 2 / 9]))


def test_hosnn_is_differentiated_at_its_moving_threshold():
    neuron, currents = homeostatic(synapse_tau=1), tensor([1.2, 0.2, 0.9]).view(3, 1, 1).requires_grad_()
    with spikeproof.nn.swap_gradient(neuron, "triangle:2"):
        neuron(currents)[0].sum().backward()
    slope = (2 - 0.3) / 4  # at u − θ = −0.3, where the fixed threshold would give 0.2
    assert_close(currents.grad.flatten(), tensor([slope * (1 - 0.5), 0, 0]))
    assert_close(neuron.rates.grad, tensor([-slope * (1.2 - 0.2)]))


def test_hosnn_signature_is_the_mean_membrane_over_unequal_batches():
    batches = [(pixels(0.2, 0.4), None), (pixels(1.2), None)]
    signature = hosnn.mean_membranes(one_neuron(tau=2, reset="hard"), batches)["layers.stem"]
    assert_close(signature.flatten(), tensor([0.6, (0.3 + 0.6 + 1.2) / 3]))


def test_hosnn_keeps_its_rates_from_going_negative():
    neuron = homeostatic()
    neuron.rates.data.fill_(-1)
    with torch.no_grad():
        hosnn.Hosnn().after_update(step_on(neuron, pixels(0.0)))
    assert neuron.rates.item() == 0


def test_stog_gates_have_the_relaxations_sign_and_slope():
    p, uniform = tensor([0.6, 0.6], requires_grad=True), tensor([0.3, 0.5])
    gates = stog.sample_gates(p, uniform)
    gates.sum().backward()
    logit = math.log(0.6 / 0.401) + (uniform / (1.001 - uniform)).log()
    q = torch.sigmoid(logit / 0.5)
    assert gates.tolist() == (logit >= 0).tolist() == [0, 1]
    assert_close(p.grad, q * (1 - q) / 0.5 * (1 / 0.6 + 1 / 0.401))


def test_stog_drops_spikes_at_inference_without_rescaling():
    neuron = stog.GatedLIF(LIF(), (100, 2), start=1.0).eval()
    neuron.gate.probabilities.data = tensor([0.25, 0.9])
    spikes = neuron(torch.full((100, 200, 2), 5.0))
    assert spikes.unique().tolist() == [0, 1] and not torch.equal(spikes[0], spikes[1])
    assert_close(spikes.mean((0, 1)), tensor([0.25, 0.9]), atol=0.01, rtol=0)


def gate_after_one_update(pixel, progress=0.0, **settings):
    model, defense = one_neuron(), stog.Stog(**{"start": 0.5, "penalty": 0, **settings})
    defense.modify(model)
    update(step_on(model, pixels(pixel, pixel), progress=progress), defense)
    return model.layers.stem.gate.probabilities.item()


def test_stog_penalty_lowers_p_within_its_range_until_it_is_frozen():
    assert gate_after_one_update(0.0, penalty=2) == pytest.approx(0.5 - 0.1 * 2 * 0.5)
    assert gate_after_one_update(0.0, penalty=2, released_sign=True) == pytest.approx(0.4)
    assert gate_after_one_update(0.0, penalty=50) == pytest.approx(0.1)
    assert gate_after_one_update(0.0, penalty=2, progress=0.5) == 0.5


def test_stog_opens_the_gate_of_a_helpful_spike_unless_the_sign_is_flipped():
    change = gate_after_one_update(2.0, task_weight=1) - 0.5
    assert change > 0.001
    assert gate_after_one_update(2.0, task_weight=0.5, released_sign=True) == pytest.approx(0.5 - change / 2)


def test_sr_adds_the_squared_finite_difference_against_the_best_wrong_class():
    model, x = linear([2, -1], [0, 1], [-5, -5]), tensor([[0.5, 0.25]])
    # z₀ − z₁ = 2x₁ − 2x₂ is 0.5, and rises by 4h along (1, −1).
    difference = (torch.sigmoid(tensor(0.5 + 0.4)) - torch.sigmoid(tensor(0.5))) / 0.1
    expected = update(step_on(model, x)) + 3 * float(difference) ** 2
    assert update(step_on(model, x), sr.SparsityRegularization(weight=3, h=0.1)) == pytest.approx(
        expected, rel=1e-5
    )


def test_sr_descends_the_squared_l1_norm_of_the_input_gradient():
    model, x = linear([2, -1], [0, 1]), tensor([[0.5, 0.25]], requires_grad=True)
    (slope,) = torch.autograd.grad(model(x).softmax(1)[0, 0], x, create_graph=True)
    exact = nn.functional.cross_entropy(model(x), tensor([0])) + slope.abs().sum() ** 2
    (expected,) = torch.autograd.grad(exact, model.weight)
    update(step_on(model, x.detach()), sr.SparsityRegularization(weight=1, h=0.001))
    assert_close(model.weight.grad, expected, atol=0.003, rtol=0)


def test_sr_does_not_take_a_models_noise_for_a_gradient():
    model = one_neuron()
    stog.Stog(start=0.5).modify(model)
    step = step_on(model, torch.full((50, 1, 1, 1), 5.0))
    assert update(step, sr.SparsityRegularization(weight=9)) == update(
        step, sr.SparsityRegularization(weight=0)
    )


def test_rat_moves_singular_values_toward_one_and_shares_onto_the_simplex():
    model = nn.ModuleList([linear([2, 0, 0], [0, 0.5, 0]), nn.Conv2d(1, 1, 2), Mixture(), Mixture()])
    model[1].weight.data.fill_(1)
    model[2].shares.data, model[3].shares.data = tensor([0.9, 0.5]), tensor([-0.5, 1.0])
    with torch.no_grad():
        rat.RegularizedAdversarialTraining(beta=0.1).after_update(step_on(model, pixels(0.0)))
    assert_close(model[0].weight.data, tensor([[2.2 - 0.8, 0, 0], [0, 0.55 - 0.0125, 0]]))
    assert_close(model[1].weight.data, torch.full((1, 1, 2, 2), 1.1 - 0.4))
    assert_close(torch.cat([model[2].shares.data, model[3].shares.data]), tensor([0.7, 0.3, 0, 1]))


def test_rat_moves_the_same_share_of_a_large_layers_rows_on_every_rank():
    def moved(**fields):
        layer = linear(*(2 * torch.eye(200)).tolist())
        with torch.no_grad():
            rat.RegularizedAdversarialTraining().after_update(step_on(layer, pixels(0.0), **fields))
        return (layer.weight.diagonal() != 2).tolist()

    assert sum(moved()) == 60 and moved(seed=1) == moved(seed=2) != moved(progress=0.5)


def test_rat_trains_on_fgsm_at_a_quarter_of_epsilon_unless_at_came_first():
    step, defense = (
        step_on(linear([1, -1], [0, 0]), tensor([[0.5, 0.5]])),
        rat.RegularizedAdversarialTraining(),
    )
    assert_close(defense.craft(step), tensor([[0.45, 0.55]]))
    assert defense.craft(replace(step, x=step.x / 2)).tolist() == [[0.25, 0.25]]


def test_rat_can_attack_through_firing_rates():
    step = step_on(one_neuron(threshold=0.1, surrogate="triangle:0.1"), pixels(0.9))
    crafted = [rat.RegularizedAdversarialTraining(bptr_share=share).craft(step).item() for share in (0, 1)]
    assert crafted == pytest.approx([0.9, 0.85])  # the triangle is flat so far above the threshold


def inputs_seen(model, x, defense, **recipe):
    seen = []
    with model.layers.stem.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
        update(step_on(model, x), defense, **recipe)
    return seen


@pytest.mark.parametrize("accumulate", [1, 2])
def test_hire_adds_clipped_sign_noise_from_one_period_to_the_next(accumulate):
    model, defense = one_neuron(steps=8, tau=1), hire.Hire(periods=4, eps=0.25, step_size=0.1)
    seen = inputs_seen(model, pixels(0.9, 0.15), defense, accumulate=accumulate)
    expected = tensor([0.9, 0.15, 0.8, 0.05, 0.7, 0, 0.65, 0])
    assert_close(torch.cat(seen, 1).flatten(1), expected.expand(2, -1))
    assert model.layers.encoder.steps == 8


def test_hire_updates_the_weights_after_each_period():
    model = one_neuron()
    update(step_on(model, pixels(1.0)), hire.Hire(eps=0), learning_rate=1, momentum=0, weight_decay=0)
    first = 1 / (1 + math.e)
    second = 1 / (1 + math.exp(1 + 2 * first))
    assert_close(model.layers.head[1].weight.data.flatten(), tensor([1 + first + second, -first - second]))


def test_hire_shares_event_frames_out_in_order():
    model = Classifier(
        {**dict(one_neuron().layers.named_children()), "encoder": FrameEncoder()}, (4, 1, 1, 1), 2
    )
    seen = inputs_seen(model, pixels(0.1, 0.2, 0.3, 0.4)[None], hire.Hire(eps=0.05))
    assert_close(torch.stack(seen).flatten(1), tensor([[0.1, 0.2], [0.25, 0.35]]))


def test_hire_can_learn_leaks_and_thresholds():
    model, defense = one_neuron(steps=4, tau=2), hire.Hire(learn_neurons=True)
    defense.modify(model)
    update(step_on(model, pixels(0.5)), defense, learning_rate=50)
    assert model.layers.stem.learned_leak.item() == 1
    assert model.layers.stem.learned_threshold.item() == pytest.approx(hire.LOWEST_THRESHOLD)
