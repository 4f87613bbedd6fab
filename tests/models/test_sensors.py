"""Sensors that are no cameras: the recipes pick a model by themselves, and it learns and is certified."""

import pytest
import torch

import spikeproof


def two_classes(shape, mark):
    """`mark` puts into half of the samples what tells them from the others."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(96, *shape, generator=generator), torch.arange(96) % 2
    x = mark(x, y)
    return {"x_train": x[:80], "y_train": y[:80], "x_test": x[80:], "y_test": y[80:]}


def bursts(x, y):
    spikes = (x < 0.05).float()
    spikes[y == 0, :, :2], spikes[y == 1, :, -2:] = 1, 1
    return spikes


def offsets(x, y):
    return x * 0.2 + torch.tensor([0.6, 0.0])[:, None] * y[:, None, None]


@pytest.mark.parametrize(
    ("recipe", "model", "data", "flags"),
    [
        ("certified", "spiking-mlp", two_classes((12, 6), bursts), {"axes": "TF", "norm": "shift", "eps": 1}),
        ("speck", "spiking-speck", two_classes((12, 6), bursts), {"axes": "TF", "norm": "shift", "eps": 1}),
        ("touch", "spiking-fixed", two_classes((12, 6), bursts), {"axes": "TF", "norm": "shift", "eps": 1}),
        (
            "certified",
            "spiking-conv1d",
            two_classes((2, 70), offsets),
            {"axes": "CL", "range": (0, 1), "eps": "0.02:0.1"},
        ),
    ],
)
def test_a_recipe_certifies_spike_trains_and_signals(tmp_path, recipe, model, data, flags):
    run = spikeproof.train(tmp_path, recipe, data=data, epochs=12, batch_size=16, width=0.25, **flags)
    proved = spikeproof.certify(
        spikeproof.load(run), data["x_test"], data["y_test"], asynchronous=recipe == "speck", **flags
    )
    assert run.recipe.model == model and proved.sum() >= 12


def test_a_fixed_neuron_has_three_exciting_inputs_and_only_the_head_learns():
    model = spikeproof.build("spiking-fixed", shape=(5, 20), classes=2, width=0.1)
    (weight,) = (weight for weight in model.layers.stem.parameters())
    assert (weight > 0).sum(1).eq(3).all() and weight.min() == 0 and not weight.requires_grad
    assert weight.sum(1)[[0, -1]].tolist() == pytest.approx([2, 32])


def test_a_model_for_other_inputs_says_what_it_takes():
    with pytest.raises(spikeproof.InputError, match=r"Expected shape \(C, L\) .* for spiking-conv1d"):
        spikeproof.build("spiking-conv1d", shape=(3, 8, 8), classes=2)
