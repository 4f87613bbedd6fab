"""`harden` on other people's checkpoints.

    python -m benchmarks.hardening.published FOLDER NAME

Writes results/hardening/published.json. FOLDER is as for `benchmarks.foreign.public_models`. MNIST's test images, which
none of these networks was trained on, are split into the data to harden on and the data to audit.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

import spikeproof
from benchmarks import results
from benchmarks.hardening.libraries import summary
from spikeproof.cli.process import tune_allocator
from spikeproof.data.sources import load

HELD_OUT = 2000
TUTORIAL = "USTC-SSE-practice/SNN_FPGA@99feb28"
# By name: a title, the repository, the factory, the checkpoint, and further keywords of `harden`.
MODELS = {
    "tutorial": (
        "SpikingJelly's tutorial network, 100 Poisson steps",
        TUTORIAL,
        "spikingjelly.activation_based.examples.lif_fc_mnist:SNN",
        "logs/T100_b64_adam_lr0.001/checkpoint_max.pth",
        {"arguments": {"tau": 2.0}, "encoder": "poisson", "loop": "audit", "steps": 100, "epochs": 2}
        | {"level": "quick", "samples": 100},
    ),
    "one-step": (
        "One-step LIF for an FPGA",
        TUTORIAL,
        "src/train.py:SimpleSNN",
        "model_weights.pth",
        {"loop": "model"},
    ),
    "speck": (
        "Sinabs' ReLU convnet for conversion",
        "synsense/sinabs@904eb89",
        f"{__spec__.name}:for_conversion",
        "examples/mnist/mnist_params.pt",
        {"epochs": 10, "level": "quick", "samples": 200},
    ),
}


def for_conversion() -> nn.Module:
    """The layers of Sinabs' example, whose script cannot be imported without a chip's software."""
    convolutions = (nn.Conv2d(*sizes, bias=False) for sizes in ((1, 20, 5), (20, 32, 5), (32, 128, 3)))
    features = [layer for convolution in convolutions for layer in (convolution, nn.ReLU(), nn.AvgPool2d(2))]
    head = nn.Flatten(), nn.Linear(128, 500, bias=False), nn.ReLU(), nn.Linear(500, 10, bias=False)
    return nn.Sequential(*features, *head)


def measure(folder: Path, name: str) -> dict:
    title, source, factory, weights, keywords = MODELS[name]
    os.chdir(folder / source.split("/")[1].partition("@")[0])
    images = load(folder / "mnist-test").test
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    data = tuple((images.take(rows), images.labels[rows]) for rows in (order[HELD_OUT:], order[:HELD_OUT]))
    started, out = time.process_time(), folder / "hardened" / name
    result = spikeproof.harden(factory, data, 0.1, weights=weights, out=out, **keywords)
    return {"title": title, "source": source, **summary(result, started)}


if __name__ == "__main__":
    tune_allocator()
    results.update(
        "hardening/published", {sys.argv[2]: (found := measure(Path(sys.argv[1]).resolve(), sys.argv[2]))}
    )
    print(found)
