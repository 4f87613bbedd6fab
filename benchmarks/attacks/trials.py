"""Running one attack on one network, judged in plain PyTorch, with the outcome cached.

Seconds are the CPU time of a process with one thread.
"""

import json
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import results
from benchmarks.attacks.networks import CACHE, Task
from spikeproof import progress, seeds
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.spec import parse_attack
from spikeproof.attacks.target import Access, Target
from spikeproof.attacks.threat import Threat
from spikeproof.hashing import digest
from spikeproof.records.atomic import write_json

BATCH_SIZE = 64


class Trial(NamedTuple):
    """For each sample: whether it is still classified correctly, and what the attack spent on it."""

    robust: Tensor
    passes: Tensor  # Forward and backward passes each count as one.
    seconds: Tensor  # The run's time, shared out by passes.

    @property
    def accuracy(self) -> float:
        return round(self.robust.double().mean().item(), 4)

    def summary(self) -> dict:
        return {"accuracy": self.accuracy, "seconds": round(self.seconds.sum().item(), 1)}


class _Counting(Target):
    def __init__(self, network, x, y, threat, access, sample_seeds) -> None:
        super().__init__(network, x, y, threat, access, sample_seeds)
        self.passes = torch.zeros(len(x))

    def logits(self, x, rows=None):
        if len(x) <= self.batch_size and rows is not None:
            self.passes[rows] += 1
        return super().logits(x, rows)

    def gradient(self, x, loss, rows=None):
        slope = super().gradient(x, loss, rows)
        self.passes[slice(None) if rows is None else rows] += 1 + slope.loss[0].numel()
        return slope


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


def trial(task: Task, attack: str, norm: str = "linf") -> Trial:
    """`attack`, spelled as for --attacks, on every sample that the network gets right."""
    found = cached(task, f"{attack} {norm}", lambda: _measure(task, attack, Threat(norm, task.eps)))
    passes = torch.tensor(found["passes"])
    return Trial(torch.tensor(found["robust"]), passes, found["seconds"] * passes / passes.sum())


def _measure(task: Task, attack: str, threat: Threat) -> dict:
    step, adapter = parse_attack(attack, threat.norm), Adapter(task.model)
    access, rows = Access(step.route, batch_size=BATCH_SIZE), correct(task, task.x).nonzero()[:, 0]
    x_adv, passes = task.x.clone(), torch.zeros(len(task.x))
    with adapter.prepared(task.x):
        # Loads the kernels, which is no part of the attack's time.
        Target(adapter, task.x[:2], task.y[:2], threat, access).gradient(
            task.x[:2], lambda logits: logits[:, 0]
        )
        started = time.process_time()
        for part in rows.split(len(rows) if step.attack.refills else BATCH_SIZE):
            x, y, streams = task.x[part], task.y[part], [seeds.derive(attack, row) for row in part.tolist()]
            target = _Counting(adapter, x, y, threat, access, streams)
            x_adv[part], passes[part] = (
                step.attack.function(target, x, y, threat, **step.settings),
                target.passes,
            )
        seconds = time.process_time() - started
    return {
        "robust": correct(task, x_adv, threat.norm).tolist(),
        "passes": passes.tolist(),
        "seconds": seconds,
    }


def describe(task: Task) -> dict:
    clean = correct(task, task.x).double().mean().item()
    return {"split": task.split, "samples": len(task.x), "eps": round(task.eps, 6), "clean": round(clean, 4)}


def publish(name: str, network: str, entry: dict) -> None:
    """Replace one network's entry in results/`name`.json."""
    networks = results.read(name)["networks"] if results.path(name).exists() else {}
    setting = {"clock": "CPU seconds, one thread", "torch": torch.__version__}
    results.write(name, {"networks": networks | {network: entry}, **setting})
