"""What STOD costs: the time of a training step, and the memory that the paper's recipes need.

    python -m benchmarks.stod.cost time      exits with 1 if STOD adds more than 10%
    python -m benchmarks.stod.cost memory

Each writes its own part of results/stod/cost.json.
"""

import argparse
import json
from contextlib import nullcontext
from functools import partial

import torch

from benchmarks import results
from benchmarks.speed.steps import interleaved
from spikeproof.attacks.threat import Threat
from spikeproof.defenses.base import Step
from spikeproof.nn.backend import kernel_name, reference_kernels
from spikeproof.records.text import read_toml
from spikeproof.runs.assembly import apply_defenses, bare_model, make_defenses
from spikeproof.runs.own_code import UserCode
from spikeproof.runs.recipe import RECIPES, parse_recipe
from spikeproof.training.update import Updater

MOST_OVERHEAD = 0.10
SHAPES = {
    "stod-cifar10": (3, 32, 32),
    "stod-imagenet": (3, 224, 224),
    "stod-cifar10-dvs": (10, 2, 128, 128),
    "stod-dvs-gesture": (20, 2, 128, 128),
}


def updater(name: str, stod: bool = True) -> Updater:
    table = read_toml(RECIPES[name])
    if not stod:
        del table["defense"], table["stod"]
    recipe = parse_recipe(table, name)
    model, defenses = bare_model(recipe, SHAPES[name], 10, UserCode()), make_defenses(recipe, UserCode())
    apply_defenses(model, defenses, recipe.seed)
    return Updater(recipe, model, list(defenses.values()))


def batch(update: Updater, samples: int) -> Step:
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(samples, *update.model.shape, generator=generator)
    return Step(update.model, x, x, torch.arange(samples) % 10, Threat("linf", 8 / 255), generator)


def step_times(samples: int, rounds: int) -> dict:
    """The loop's whole update of spiking-vgg11: forward, GOR, backward, SGD and the kernels' Cayley step."""
    updaters = {"plain": updater("stod-cifar10", stod=False), "stod": updater("stod-cifar10")}
    times = interleaved({name: partial(u, batch(u, samples)) for name, u in updaters.items()}, rounds)
    return {
        "batch": samples,
        "rounds": rounds,
        "threads": torch.get_num_threads(),
        "kernel": kernel_name(updaters["stod"].model, "cpu"),
        "milliseconds": times,
        "overhead": round(times["stod"] / times["plain"] - 1, 4),
    }


def saved_bytes(update: Updater, samples: int) -> int:
    """The storage that the loss keeps for its backward pass."""
    storages, step = {}, batch(update, samples)

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        update.defenses[0].loss(step, step.task_loss(step.logits))
    return sum(storage.nbytes() for storage in storages.values())


def memory(name: str) -> dict:
    """Per sample: the growth from two samples to three. Plain PyTorch keeps the most, so it is the bound."""
    update, per_sample = updater(name), {}
    for path, kernels in {"fused": nullcontext, "reference": reference_kernels}.items():
        with kernels():
            per_sample[path] = saved_bytes(update, 3) - saved_bytes(update, 2)
    piece = update.recipe.batch_size // update.recipe.accumulate
    return {
        "megabytes_per_sample": {path: round(size / 1e6, 1) for path, size in per_sample.items()},
        "samples_at_once": piece,
        "gigabytes_at_once": {path: round(piece * size / 1e9, 1) for path, size in per_sample.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["time", "memory"])
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    chosen = parser.parse_args()
    found = (
        step_times(chosen.batch, chosen.rounds) if chosen.part == "time" else {n: memory(n) for n in SHAPES}
    )
    results.update("stod/cost", {"torch": torch.__version__, chosen.part: found})
    print(json.dumps(found, indent=2))
    if chosen.part == "time" and found["overhead"] > MOST_OVERHEAD:
        raise SystemExit(f"STOD adds {found['overhead']:.1%} to a step, more than {MOST_OVERHEAD:.0%}.")


if __name__ == "__main__":
    main()
