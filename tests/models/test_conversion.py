import pytest
import torch

import spikeproof
from spikeproof.models.conversion import best_ceiling
from tests.training import tiny


def test_the_ceiling_fits_each_channel():
    levels = torch.arange(5.0).repeat(10)
    ceilings = best_ceiling(torch.stack([levels, levels / 8, levels * 0]), steps=4)
    assert ceilings[:2].tolist() == [4, 0.5] and ceilings[2] > 0


@pytest.mark.parametrize(("name", "side"), [("convnet", 16), ("vgg11", 32)])
def test_a_converted_twin_approaches_the_twins_logits_as_steps_grow(tmp_path, name, side):
    data = tiny.images(side)
    twin = tiny.train(tmp_path / "twin", model=name, data=data, epochs=12, width=0.0625)
    expected = twin.load()(data["x_train"])

    def error(steps):
        settings = {"model": f"spiking-{name}", "init": twin.folder, "steps": steps, "width": 0.0625}
        run = tiny.train(tmp_path / str(steps), data=data, epochs=0, **settings)
        return (run.load()(data["x_train"]) - expected).norm() / expected.norm()

    assert error(32) < min(0.15, error(4) / 2)


@pytest.mark.parametrize("copies", [2, 3])
def test_copies_of_a_neuron_fire_as_it_would_in_as_many_times_the_steps(tmp_path, copies):
    twin = tiny.train(tmp_path / "twin", model="convnet", epochs=3, width=0.25)
    x, settings = tiny.images()["x_train"], {"model": "spiking-convnet", "init": twin.folder, "epochs": 0}
    longer = tiny.train(tmp_path / "longer", width=0.25, steps=2 * copies, **settings).load()
    wider = tiny.train(tmp_path / "wider", width=0.25, steps=2, copies=[copies, 1, 1], **settings).load()
    rates = wider.output_of("stem", x).mean(0).unflatten(1, (-1, copies)).mean(2)
    assert (rates - longer.output_of("stem", x).mean(0)).abs().gt(1e-5).float().mean() < 1e-3
    assert 0 < rates.mean() < 1


def test_copies_in_every_layer_bring_the_logits_nearer_to_the_twins(tmp_path):
    data = tiny.images(16)
    twin = tiny.train(tmp_path / "twin", model="convnet", data=data, epochs=12, width=0.0625)
    settings = {"model": "spiking-convnet", "data": data, "init": twin.folder, "epochs": 0, "width": 0.0625}

    def error(copies):
        run = tiny.train(tmp_path / str(copies), steps=4, copies=[copies] * 3, **settings)
        return (run.load()(data["x_train"]) - twin.load()(data["x_train"])).norm()

    assert error(8) < error(1) / 2


@pytest.mark.parametrize(
    ("model", "copies", "message"),
    [
        ("spiking-convnet", [2, 2], "has 3 convolutions"),
        ("spiking-convnet", [], "has 3 convolutions"),
        ("spiking-convnet", [1, 0, 1], "greater than or equal to 1"),
        ("spiking-compact", [2, 2], "spiking-compact has none"),
        ("convnet", [2, 2, 2], "convnet has none"),
    ],
)
def test_copies_that_fit_no_layers_are_refused(model, copies, message):
    with pytest.raises(spikeproof.InputError, match=message):
        spikeproof.build(model, shape=(1, 8, 8), classes=3, copies=copies)


def test_the_robust_recipe_trains_its_own_twin(tmp_path):
    run = spikeproof.train(
        tmp_path / "a", "robust", data=tiny.images(), width=0.25, twin={"epochs": 2}, seed=5
    )
    twin = spikeproof.train(
        tmp_path / "twin", "robust-twin", data=tiny.images(), width=0.25, epochs=2, seed=5
    )
    from_twin = spikeproof.train(tmp_path / "b", "robust", data=tiny.images(), init=twin.folder, seed=5)
    assert tiny.weights(run) == tiny.weights(from_twin)
    spikes = run.load().layers.stem[0].activation(torch.rand(8, 100))
    assert spikes.unique().tolist() == [0, 1]
