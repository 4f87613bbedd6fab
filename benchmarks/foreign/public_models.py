"""Other people's models, each audited from its authors' files by one command.

    python -m benchmarks.foreign.public_models FOLDER NAME

FOLDER holds a checkout of each repository under its own name, and MNIST's two test files in mnist-test/.
The packages that a model imports must be installed. Each model needs a process of its own, since their
modules share names. Data and weights that are made here are kept in FOLDER, and so are the audits.
"""

import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import results
from spikeproof import seeds, usercode
from spikeproof.adapters.foreign.backends import runnable_backends
from spikeproof.adapters.foreign.loading import load_model
from spikeproof.cli.app import main
from spikeproof.data.simulation.saccades import simulate
from spikeproof.data.sources import load
from spikeproof.records.audit import read_adversarial, read_audit
from spikeproof.records.flags import Driving
from spikeproof.records.text import parse_assignments

MNIST, SACCADES, GARMENTS, RANDOM = "MNIST", "MNIST, simulated saccades", "Fashion-MNIST", "random"


@dataclass(frozen=True)
class Public:
    title: str
    source: str  # OWNER/REPOSITORY@COMMIT, and the folder in it from which the command is given.
    command: str
    steps: int
    data: str | Callable[[], Tensor]  # Random inputs stand in where the data cannot be had.
    own_loop: Callable[[nn.Module, Tensor], Tensor]  # The authors' way from inputs to logits.
    updates: int = 0  # Where no weights are published, the model is trained here for so many.


def plain_call(model, x):
    for module in model.modules():
        if hasattr(module, "surrogate_function"):
            module.reset()
    return model(x)


def poisson_loop(model, x):
    from spikingjelly.activation_based import encoding, functional

    functional.reset_net(model)
    return sum(model(encoding.PoissonEncoder()(x)) for _ in range(100))


def snntorch_loop(model, x):
    from snntorch import utils

    utils.reset(model)
    return sum(model(step)[0] for step in x.unbind(1))


def in_sinabs(file, x):
    from tests.graph.exchange.graphs import in_library

    return in_library("sinabs", file, x.transpose(0, 1)).mean(0)


TUTORIAL, NEUROBENCH = "USTC-SSE-practice/SNN_FPGA@99feb28", "NeuroBench/neurobench@e521c28"
TRANSFORMER = (
    "--arg img_size_h=32 --arg img_size_w=32 --arg patch_size=4 --arg embed_dims=32 --arg num_heads=8 "
    "--arg mlp_ratios=2 --arg in_channels=3 --arg num_classes=10 --arg sr_ratios=1 --arg T=2"
)


def architecture(title, source, command, steps, updates, own_loop=plain_call, eps="8/255") -> Public:
    return Public(title, source, f"{command} --eps {eps} --samples 10", steps, GARMENTS, own_loop, updates)


MODELS = {
    "tutorial": Public(
        "SpikingJelly's tutorial network",
        TUTORIAL,
        "spikingjelly.activation_based.examples.lif_fc_mnist:SNN --arg tau=2.0 "
        "--weights logs/T100_b64_adam_lr0.001/checkpoint_max.pth --encoder poisson --loop audit --steps 100 "
        "--eps 0.05 --samples 100",
        100,
        MNIST,
        poisson_loop,
    ),
    "one-step": Public(
        "One-step LIF for an FPGA",
        TUTORIAL,
        "src/train.py:SimpleSNN --weights model_weights.pth --loop model --eps 0.02 --samples 200",
        1,
        MNIST,
        lambda model, x: model(x),
    ),
    "resonate": Public(
        "Balanced resonate-and-fire RNN",
        "AdaptiveAILab/brf-neurons@5d45b0e",
        "snn.models:SimpleResRNN --arg input_size=1 --arg hidden_size=256 --arg output_size=10 "
        "--arg label_last=true --arg pruning=true --weights experiments/smnist/models/09-29* "
        "--input-shape 784,1 --layout TN --output 0 --eps 0.1 --samples 10",
        784,
        MNIST,
        lambda model, x: model(x.flatten(1).T[..., None])[0].mean(0),
    ),
    "nir": Public(
        "The NIR paper's convnet",
        "neuromorphs/NIR@7232ada",
        "paper/02_cnn/cnn_sinabs.nir --reading sinabs --eps 0.02 --samples 10",
        10,
        SACCADES,
        in_sinabs,
    ),
    "motion": Public(
        "NeuroBench, motion sensors",
        f"{NEUROBENCH} examples/nehar",
        "SCNN.py:SCNN --weights model_data/WISDM_snnTorch.ckpt --range -4,4 --eps 0.2",
        40,
        lambda: (torch.randn(10, 1, 6) + torch.randn(10, 40, 6) / 2).clamp(-4, 4),
        lambda model, x: model(x).sum(0),
    ),
    "speech": Public(
        "NeuroBench, speech commands",
        f"{NEUROBENCH} examples/gsc",
        "SNN.py:net --weights model_data/s2s_gsc_snntorch --loop audit --output 0 --range -1,1 --eps 0.1",
        201,
        lambda: torch.randint(-1, 2, (10, 201, 20)).float(),
        snntorch_loop,
    ),
    "eeg": Public(
        "NeuroBench, EEG",
        f"{NEUROBENCH} examples/eeg_mi",
        "model.py:EEG_SNN --weights model_data/best_model.pt --range -4,4 --eps 0.05",
        250,
        lambda: torch.randn(10, 250, 62).clamp(-4, 4),
        lambda model, x: model(x).sum(1),
    ),
    "gestures": Public(
        "NeuroBench, gestures",
        f"{NEUROBENCH} examples/dvs_gesture",
        "snn.py:Net --weights model_data/dvs_gesture_snn --loop audit --output 0 --eps 0.5",
        150,
        lambda: torch.poisson(F.interpolate(torch.rand(4, 150, 2, 4, 4) ** 16, (2, 32, 32)) * 4),
        snntorch_loop,
    ),
    "spikformer": architecture(
        "Spikformer",
        "ZK-Zhou/spikformer@6212689 cifar10",
        f"model.py:spikformer {TRANSFORMER} --arg depths=1",
        2,
        100,
    ),
    "spike-driven": architecture(
        "Spike-driven Transformer",
        "BICLab/Spike-Driven-Transformer@3faa822",
        f"model/spikeformer.py:sdt {TRANSFORMER} --arg depths=1 --arg \"pooling_stat='0011'\"",
        2,
        100,
        lambda model, x: plain_call(model, x)[0],
    ),
    "qkformer": architecture(
        "QKFormer",
        "zhouchenlin2096/QKFormer@c2a00e8 cifar10",
        f"model.py:QKFormer {TRANSFORMER} --arg depths=3",
        2,
        100,
        eps="0.3",
    ),
    "psn": architecture(
        "Parallel spiking neuron",
        "fangwei123456/Parallel-Spiking-Neuron@2bfcba4 cifar10",
        "train_cf10.py:CIFAR10Net --arg channels=8 --arg neu=if5 --arg T=4 --layout TN --steps 4",
        4,
        100,
        lambda model, x: model(x.repeat(4, 1, 1, 1, 1)).mean(0),
    ),
    "qcfs": architecture("QCFS ResNet-20", "putshua/ANN_SNN_QCFS@eca136b", "Models:resnet20", 1, 60),
    "spike-driven-v3": architecture(
        "Spike-driven Transformer v3",
        "BICLab/Spike-Driven-Transformer-V3@00fcd1f SDT_V3/Classification/Model_Base",
        "models.py:Spiking_vit_MetaFormer_Spike_SepConv --arg 'embed_dim=[8,8,16,16]' --arg num_heads=2 "
        "--arg mlp_ratios=1 --arg in_channels=3 --arg num_classes=10 --arg depths=8 --arg sr_ratios=1",
        1,
        200,
    ),
    "ms-resnet": architecture(
        "MS-ResNet-18", "Ariande1/MS-ResNet@7c5f006", "models/MS_ResNet.py:resnet18", 6, 25, eps="0.3"
    ),
}


def arguments(words: list[str]) -> dict:
    return parse_assignments(value for flag, value in pairwise(words) if flag == "--arg")


def built(words: list[str]) -> nn.Module:
    return load_model(words[0], None, Driving(arguments=arguments(words))).model


def garments(split) -> tuple[Tensor, Tensor]:
    return F.pad(split.take(slice(None)), (2, 2, 2, 2)).expand(-1, 3, -1, -1), split.labels


def train(public: Public, words: list[str], file: Path) -> None:
    """Untrained, a deep spiking network is silent, and its audit would show nothing."""
    model, (x, y) = built(words).train(), garments(load("fashion-mini").train)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, public.updates)
    with seeds.global_seed("training"), runnable_backends(model, x.device):
        for rows in torch.randint(len(y), (public.updates, 16)):
            optimizer.zero_grad()
            F.cross_entropy(public.own_loop(model, x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    torch.save(model.state_dict(), file)


@torch.no_grad()
def own_predictions(public: Public, words: list[str], x: Tensor) -> Tensor:
    """[draws, N], from the authors' loop on weights that PyTorch alone has loaded."""
    if "--weights" not in words:
        return public.own_loop(words[0], x).argmax(1)[None]
    model = built(words).eval()
    stored = torch.load(words[words.index("--weights") + 1], map_location="cpu", weights_only=True)
    stored = next((stored[key] for key in ("net", "state_dict", "model_state_dict") if key in stored), stored)
    model.load_state_dict({key.removeprefix("model."): tensor for key, tensor in stored.items()})
    with seeds.global_seed("own loop"), runnable_backends(model, x.device), usercode.search_path(words[0]):
        draws = 20 if "--encoder" in words else 1
        return torch.stack([public.own_loop(model, x).argmax(1) for _ in range(draws)])


def saccades(mnist: Path) -> tuple[Tensor, Tensor]:
    """Ten frames of 30 ms for each of 100 digits, on N-MNIST's sensor of 34×34."""
    test = load(mnist, purpose="test").test
    frames = np.zeros((100, 10, 2, 34, 34), np.float32)
    for sample, image in zip(frames, F.pad(test.take(slice(100)), (3, 3, 3, 3)), strict=True):
        events = simulate(image.numpy())
        np.add.at(sample, (np.minimum(events.t // 30_000, 9), events.p.astype(int), events.y, events.x), 1)
    return torch.from_numpy(frames), test.labels[:100]


def test_data(public: Public, words: list[str], folder: Path, name: str) -> Path:
    if public.data == MNIST:
        return folder / "mnist-test"
    if public.data == GARMENTS:
        x, y = (part[:100] for part in garments(load("fashion-mini").test))
    elif public.data == SACCADES:
        x, y = saccades(folder / "mnist-test")
    else:
        with seeds.global_seed("inputs"):
            x = public.data()
        y = own_predictions(public, words, x)[0]
    np.savez(folder / f"{name}.npz", x=x.numpy(), y=y.numpy())
    return folder / f"{name}.npz"


def prepare(folder: Path, name: str) -> list[str]:
    """Go to the model's folder, and give the words of its command."""
    public = MODELS[name]
    repository, _, inside = public.source.partition(" ")
    os.chdir(folder / repository.split("/")[1].partition("@")[0] / inside)
    words = [
        str(next(Path().glob(word))) if word[-1] == "*" else word for word in shlex.split(public.command)
    ]
    if public.updates:
        if not (weights := folder / f"{name}.pt").exists():
            train(public, words, weights)
        words += ["--weights", str(weights)]
    return [*words, "--data", str(test_data(public, words, folder, name))]


def audit(folder: Path, name: str) -> dict:
    public, out, words = MODELS[name], folder / "audits" / name, prepare(folder, name)
    try:
        main(["audit", *words, "--level", "quick", "--out", str(out), "--overwrite"])
    except SystemExit as ended:
        if ended.code:
            raise
    record, inputs = read_audit(out), read_adversarial(out)
    own = own_predictions(public, words, torch.from_numpy(inputs.x_clean)).numpy()
    return {
        "title": public.title,
        "source": public.source,
        "command": public.command,
        "updates": public.updates,
        "steps": public.steps,
        "data": RANDOM if callable(public.data) else public.data,
        "samples": record.samples,
        "eps": record.threat.eps,
        "layers_found": record.spiking_layers.found,
        "layers_reached": record.spiking_layers.swapped,
        "trusted": record.trusted,
        "doubts": {check.name: check.detail for check in record.checks if check.in_doubt},
        "own_loop": float((own == inputs.y).mean()),
        "clean": record.clean.accuracy,
        "pgd7": record.literature["pgd7"],
        "audited": record.robust.accuracy,
    }


if __name__ == "__main__":
    results.update("foreign/public-models", {sys.argv[2]: audit(Path(sys.argv[1]).resolve(), sys.argv[2])})
