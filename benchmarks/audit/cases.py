"""What a whole `standard` audit finds and costs on image networks, and how much its seed matters.

    python -m benchmarks.audit.cases WORK [NETWORK...] [--seeds N]

The networks are kept in WORK. Each replaces its own part of the record.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from benchmarks.attacks.recipes import FASHION
from benchmarks.audit.families import Task
from benchmarks.audit.truth import audited, summary
from spikeproof.data.sampling import balanced_indices
from spikeproof.data.sources import load

RECORD = "audit/cases"
BRIEF = {**FASHION, "model": "spiking-convnet", "epochs": 2, "at": {"steps": 2}}
RUNS = {
    "hard-reset": {
        **FASHION,
        "model": "spiking-convnet",
        "epochs": 3,
        "neuron": {"tau": 2.0, "reset": "hard"},
    },
    "spiking": {**BRIEF, "width": 0.5},
    "spiking-wide": {**BRIEF, "width": 1},
    "robust-twin": {"recipe": "robust-twin", "data": "fashion-mini", "width": 0.25, "epochs": 4},
    "robust": {
        "recipe": "robust",
        "steps": 8,
        "defense": "at,dither",
        "data": "fashion-mini",
        "width": 0.25,
        "init": "robust-twin",
    },
    "ctrw": {**FASHION, "model": "convnet", "defense": "ctrw,at", "epochs": 3},
}
MLP_STEPS, MLP_UPDATES = 25, 300

# A model, and the options that drive it.
Driven = tuple[nn.Module, dict]


def run(name: str, work: Path) -> Driven:
    settings = RUNS[name]
    if not (work / name / "model.safetensors").exists():
        if "init" in settings:
            run(settings["init"], work)
            settings = {**settings, "init": str(work / settings["init"])}
        spikeproof.train(work / name, device="cpu", **settings)
    return spikeproof.load(work / name), {}


def spikingjelly_convnet(work: Path) -> Driven:
    """The weights of a run of ours, in three blocks of SpikingJelly's layers that take all steps at once."""
    from spikingjelly.activation_based import functional, layer, neuron

    ours, layers = run("hard-reset", work)[0], []
    for block in (module for module in ours.modules() if hasattr(module, "conv")):
        conv = layer.Conv2d(block.conv.in_channels, block.conv.out_channels, 3, padding=1, bias=False)
        norm = layer.BatchNorm2d(block.conv.out_channels)
        conv.load_state_dict(block.conv.state_dict())
        norm.load_state_dict(block.norm.state_dict())
        layers += [conv, norm, neuron.LIFNode(tau=2.0, decay_input=False), layer.AvgPool2d(2)]
    head = layer.Linear(ours.layers.head[-1].in_features, 10)
    head.load_state_dict(ours.layers.head[-1].state_dict())
    model, normalize = nn.Sequential(*layers, layer.Flatten(), head), ours.layers.normalize
    functional.set_step_mode(model, "m")
    return model, {"layout": "TN", "steps": 4, "mean": float(normalize.mean), "std": float(normalize.std)}


class Mlp(nn.Module):
    """Written as in snnTorch's tutorials, but read out by the last layer's mean current."""

    def __init__(self) -> None:
        from snntorch import Leaky

        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(784, 128), nn.Linear(128, 64), nn.Linear(64, 10)
        self.lif1, self.lif2 = Leaky(beta=0.9), Leaky(beta=0.9)

    def forward(self, x: Tensor) -> Tensor:
        mem1, mem2, outputs = self.lif1.init_leaky(), self.lif2.init_leaky(), []
        for _ in range(MLP_STEPS):
            spk1, mem1 = self.lif1(self.fc1(x.flatten(1)), mem1)
            spk2, mem2 = self.lif2(self.fc2(spk1), mem2)
            outputs.append(self.fc3(spk2))
        return torch.stack(outputs).mean(0)


def snntorch_mlp(work: Path) -> Driven:
    torch.manual_seed(0)
    model, weights = Mlp(), work / "snntorch.safetensors"
    if not weights.exists():
        train, optimizer = load(FASHION["data"]).train, torch.optim.Adam(model.parameters(), 0.002)
        for update in range(MLP_UPDATES):
            rows, eps = (
                torch.randint(len(train.labels), (64,)),
                FASHION["eps"] * min(1, 3 * update / MLP_UPDATES),
            )
            x, y = train.take(rows).requires_grad_(), train.labels[rows]
            (gradient,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
            optimizer.zero_grad()
            F.cross_entropy(model((x.detach() + eps * gradient.sign()).clamp(0, 1)), y).backward()
            optimizer.step()
        save_file(model.state_dict(), weights)
    model.load_state_dict(load_file(weights))
    return model, {}


class Case(NamedTuple):
    build: Callable[[Path], Driven]
    samples: int


CASES = {
    "spiking": Case(partial(run, "spiking"), 256),
    "spiking-wide": Case(partial(run, "spiking-wide"), 200),
    "spikingjelly": Case(spikingjelly_convnet, 256),
    "snntorch": Case(snntorch_mlp, 256),
    "robust": Case(partial(run, "robust"), 64),
    "ctrw": Case(partial(run, "ctrw"), 128),
}


def measure(work: Path, name: str, seeds: int) -> dict:
    case = CASES[name]
    (model, options), test = case.build(work), load(FASHION["data"]).test
    chosen = balanced_indices(test.labels, case.samples, 0)
    task = Task(model, test.take(chosen), test.labels[chosen], {"eps": FASHION["eps"], **options})
    # Loads the kernels, which is no part of the audit's time.
    spikeproof.audit(model, task.x[:2], task.y[:2], 0, attacks="fgsm", draws=1, **options)
    return summary([audited(task, seed) for seed in range(seeds)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.audit.cases", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, default=3, help="audits of each network")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - set(CASES):
        parser.error(f"There is no network {unknown.pop()}.")
    torch.set_num_threads(1)
    for network in arguments.networks or CASES:
        entry = measure(arguments.work.resolve(), network, arguments.seeds)
        print(network, entry, flush=True)
        results.update(RECORD, {network: entry})
