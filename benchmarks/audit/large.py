"""`standard` against long special-purpose attacks, on networks too large for an exact answer.

    python -m benchmarks.audit.large WORK [NETWORK...] [--recordings FOLDER] [--seeds N]

FOLDER holds N-MNIST recordings as train/DIGIT/*.bin and test/DIGIT/*.bin. The networks, and what the special
attacks leave of their samples, are kept in WORK.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from benchmarks.audit.families import Task
from benchmarks.audit.truth import audited, summary
from spikeproof import seeds
from spikeproof.attacks.losses import rival, targeted_margin
from spikeproof.data.sampling import balanced_indices
from spikeproof.nn import LIF, swap_gradient

RECORD, SAMPLES, UPDATES, STEPS = "audit/large", 100, 250, 8
SPECIAL_STEPS, SPECIAL_RIVALS = 150, 3


class Mlp(nn.Module):
    """It takes images, which an `encoder` may turn into spikes, or event frames."""

    def __init__(self, inputs: int, encoder: bool = False, counts: bool = False) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(inputs, 96), nn.Linear(96, 48), nn.Linear(48, 10)
        self.encoder, self.neuron, self.counts = LIF(tau=None) if encoder else None, LIF(tau=4.0), counts

    def currents(self, x: Tensor) -> Tensor:
        """Of the last layer, from what the first takes: [T, N, inputs], or [N, inputs] at every step."""
        hidden = self.neuron((self.first(x) + 0.4).expand(STEPS, -1, -1))
        return 2 * self.last(self.neuron(2 * self.second(hidden) + 0.4)) + 0.4

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 1).flatten(2) if x.ndim == 5 else x.flatten(1)
        currents = self.currents(self.encoder(x.expand(STEPS, -1, -1)) if self.encoder else x)
        return self.neuron(currents).sum(0) if self.counts else currents.mean(0)


def images(_: Path | None, split: str) -> tuple[Tensor, Tensor]:
    data = getattr(spikeproof.load_data("fashion-mini"), split)
    return F.adaptive_avg_pool2d(data.take(torch.arange(len(data.labels))), 14), data.labels


@cache
def frames(recordings: Path | None, split: str) -> tuple[Tensor, Tensor]:
    if recordings is None:
        raise SystemExit("This network needs --recordings.")
    data = getattr(spikeproof.load_data(str(recordings), frames=STEPS, binning="time"), split)
    return data.take(torch.arange(len(data.labels))).float(), data.labels


def binary_frames(recordings: Path | None, split: str) -> tuple[Tensor, Tensor]:
    x, y = frames(recordings, split)
    return x.clamp_max(1), y


def choosing_trains(task: Task) -> Tensor:
    """Each pixel takes the spike train in its reach that the mean of the gradients at the trains favours."""
    model, x, y, eps = task.model, task.x.flatten(1), task.y, task.options["eps"]
    values = (x + eps * torch.linspace(-1, 1, 21)[:, None, None]).clamp(0, 1)
    trains = model.encoder(values.expand(STEPS, -1, -1, -1))

    def run(goal: Tensor, rows: Tensor) -> Tensor:
        choice, mean = torch.full_like(x[rows], 10).long(), 0.0
        standing, offered = torch.ones_like(goal, dtype=torch.bool), trains[:, :, rows]
        for step in range(SPECIAL_STEPS):
            spikes = offered.gather(1, choice.expand(STEPS, 1, -1, -1))[:, 0].requires_grad_()
            logits = model.currents(spikes).mean(0)
            standing &= logits.argmax(1) == y[rows]
            (gradient,) = torch.autograd.grad(targeted_margin(logits, y[rows], goal).sum(), spikes)
            mean = mean + (gradient / gradient.abs().mean((0, 2), True).clamp_min(1e-30) - mean) / (
                1 + step / 4
            )
            choice = (offered * mean[:, None]).sum(0).argmax(0)
        return standing

    return _toward_each_rival(task, run)


def on_membranes(task: Task) -> Tensor:
    """PGD with momentum on the last layer's mean current, in place of its counts."""
    model, x, y, eps = task.model, task.x.flatten(1), task.y, task.options["eps"]

    def run(goal: Tensor, rows: Tensor) -> Tensor:
        x_adv, mean, standing = x[rows], 0.0, torch.ones_like(goal, dtype=torch.bool)
        for step in range(SPECIAL_STEPS):
            currents = model.currents(leaf := x_adv.clone().requires_grad_())
            standing &= model.neuron(currents).sum(0).argmax(1) == y[rows]
            (gradient,) = torch.autograd.grad(targeted_margin(currents.mean(0), y[rows], goal).sum(), leaf)
            mean = 0.7 * mean + gradient / gradient.abs().mean(1, True).clamp_min(1e-30)
            x_adv = x_adv + eps * 0.03 ** (step / SPECIAL_STEPS) * mean.sign()
            x_adv = x_adv.clamp(x[rows] - eps, x[rows] + eps).clamp(0, 1)
        return standing

    return _toward_each_rival(task, run)


def _toward_each_rival(task: Task, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    logits = task.model(task.x)
    standing = logits.argmax(1) == task.y
    for rank, sharpness in [(1, 4), (1, 12), *((rank, 6) for rank in range(2, SPECIAL_RIVALS + 1))]:
        rows = standing.nonzero()[:, 0]
        with swap_gradient(task.model, f"arctan:{sharpness}"):
            standing[rows] = run(rival(logits, task.y, rank)[rows], rows)
    return standing


def named(attacks: list[str], task: Task) -> Tensor:
    """The attacks in turn, each on the survivors of those before."""
    standing = task.model(task.x).argmax(1) == task.y
    for attack in attacks:
        rows = standing.nonzero()[:, 0]
        found = spikeproof.audit(
            task.model, task.x[rows], task.y[rows], attacks=attack, **task.options
        ).adversarial
        standing[rows[found.index]] = torch.from_numpy(found.prediction == found.y)
    return standing


class Case(NamedTuple):
    data: Callable[[Path | None, str], tuple[Tensor, Tensor]]
    design: dict
    options: dict
    special: Callable[[Task], Tensor]


_SPARSE = ["spikefool(rounds=10,steps=20,targets=3)", "sda(queries=1000)"]
_RETIMING = [f"retime(steps=100,toward={rank},gradient=arctan:6,detach_reset=true)" for rank in range(3)]
CASES = {
    "encoder": Case(images, {"encoder": True}, {"eps": 0.04}, choosing_trains),
    "counts": Case(images, {"counts": True}, {"eps": 0.04}, on_membranes),
    "n-mnist-l0": Case(
        binary_frames, {}, {"norm": "l0", "eps": 30, "range": (0, 1)}, partial(named, _SPARSE)
    ),
    "n-mnist-shift": Case(frames, {}, {"norm": "shift", "eps": 1}, partial(named, _RETIMING)),
}


def prepared(work: Path, name: str, recordings: Path | None) -> tuple[Task, Tensor]:
    """The network with its test samples, and which of those the special attack leaves."""
    case, path = CASES[name], work / f"{name}.safetensors"
    x, y = case.data(recordings, "test")
    chosen = balanced_indices(y, SAMPLES, 0)
    with seeds.global_seed(name):
        model = Mlp(x[0, 0].numel() if x.ndim == 5 else x[0].numel(), **case.design)
        task = Task(model, x[chosen], y[chosen], case.options)
        if not path.exists():
            _train(model, *case.data(recordings, "train"))
            work.mkdir(parents=True, exist_ok=True)
            save_file({"special": case.special(task), **model.state_dict()}, path)
    stored = load_file(path)
    special = stored.pop("special")
    model.load_state_dict(stored)
    model.eval().requires_grad_(False)
    return task, special


def _train(model: Mlp, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.002 if x.ndim == 5 else 0.005)
    for _ in range(UPDATES):
        rows = torch.randint(len(x), (48,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.eval().requires_grad_(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.audit.large", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--recordings", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="audits of each network")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - set(CASES):
        parser.error(f"There is no network {unknown.pop()}.")
    torch.set_num_threads(1)
    for network in arguments.networks or CASES:
        task, special = prepared(arguments.work, network, arguments.recordings)
        audits = [audited(task, seed) for seed in range(arguments.seeds)]
        only = [int((audit.standing & ~special).sum()) for audit in audits]
        entry = {"special": int(special.sum()), "broken_only_by_special": only, **summary(audits)}
        print(network, entry, flush=True)
        results.update(RECORD, {network: entry})
