import pytest
import torch

import spikeproof
from spikeproof.data.sources import NAMES
from spikeproof.records.text import read_toml
from spikeproof.runs.recipe import RECIPES, parse_recipe

# Model, T, learning rate, weight decay, epochs, batch size and p.
TABLE_7 = {
    "cifar10": ("spiking-vgg11", 4, 0.1, 5e-5, 200, 128, 8),
    "cifar100": ("spiking-vgg11", 4, 0.1, 5e-4, 200, 128, 8),
    "imagenet": ("spiking-nf-resnet18", 4, 0.1, 1e-5, 150, 512, 16),
    "cifar10-dvs": ("spiking-vgg11", 10, 0.05, 5e-4, 200, 128, 8),
    "dvs-gesture": ("spiking-vgg11", 20, 0.05, 5e-5, 200, 8, 8),
}


@pytest.mark.parametrize("data", TABLE_7)
def test_a_recipe_is_its_row_of_table_7(data):
    r = parse_recipe(read_toml(RECIPES[f"stod-{data}"]), data)
    steps, stod = r.dataset.frames if "dvs" in data else r.steps, r.defense_settings["stod"]
    found = (r.model, steps, r.learning_rate, r.weight_decay, r.epochs, r.batch_size, stod["patch"])
    assert found == TABLE_7[data] and r.data == data and data in NAMES
    assert (stod["learning_rate"], stod["gor"], r.warmup, r.neuron.tau) == (0.05, 0.05, 0, 1.1)


@pytest.mark.parametrize("data", TABLE_7)
def test_a_recipe_runs_on_data_of_its_kind(data, tmp_path):
    steps, patch = TABLE_7[data][1], TABLE_7[data][-1]
    shape = (steps, 2, 32, 32) if "dvs" in data else (3, 32, 32)
    x = torch.rand(10, *shape, generator=torch.Generator().manual_seed(0)).round()
    arrays = {"x_train": x, "y_train": torch.arange(10) % 2, "x_test": x[:2] / 2, "y_test": torch.arange(2)}
    small = {"width": 0.03, "epochs": 1, "gtc_batches": 1}
    run = spikeproof.train(tmp_path, f"stod-{data}", data=arrays, device="cpu", **small)
    assert run.load().layers.stod.kernels.shape[:2] == (steps, shape[-3] * patch**2)
