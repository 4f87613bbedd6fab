"""Judging an attack's inputs in plain PyTorch, and caching the outcome.

Seconds are the CPU time of a process with one thread.
"""

import json
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import results
from benchmarks.attacks.networks import CACHE, Task
from spikeproof import progress
from spikeproof.attacks.threat import Threat
from spikeproof.hashing import digest
from spikeproof.records.atomic import write_json


@torch.no_grad()
def correct(task: Task, x_adv: Tensor, norm: str = "linf") -> Tensor:
    """[N]: right on the clean input and on `x_adv`, which must be within budget."""
    assert Threat(norm, task.eps).contains(x_adv, task.x).all()
    return (task.model(task.x).argmax(1) == task.y) & (task.model(x_adv).argmax(1) == task.y)


def cached(task: Task, label: str, measure: Callable[[], dict]) -> dict:
    """Keyed by the weights and the samples. Delete the cache's `trials` folder after changing an attack."""
    key = digest(label, task.eps, task.x, *task.model.state_dict().values())
    path = CACHE / "trials" / f"{task.name}-{key[:16]}.json"
    if not path.exists():
        progress.say(f"{task.name}: {label}")
        write_json(path, {"label": label, **measure()})
    return json.loads(path.read_text())


def describe(task: Task) -> dict:
    clean = correct(task, task.x).double().mean().item()
    return {"split": task.split, "samples": len(task.x), "eps": round(task.eps, 6), "clean": round(clean, 4)}


def publish(name: str, network: str, entry: dict) -> None:
    """Replace one network's entry in results/`name`.json."""
    networks = results.read(name)["networks"] if results.path(name).exists() else {}
    setting = {"clock": "CPU seconds, one thread", "torch": torch.__version__}
    results.write(name, {"networks": networks | {network: entry}, **setting})
