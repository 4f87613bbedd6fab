"""`Adversary` beside a hand-written PGD, and a step through `Bounds` beside the library's own plain step.

    python -m benchmarks.hardening.own_loop WORK_FOLDER [NAME ...]

Writes results/hardening/own-loop.json. The folder is that of `benchmarks.hardening.libraries`, whose plain networks it
takes. The times are processor times, in turns within one process.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spikeproof
from benchmarks import results
from benchmarks.hardening import networks
from benchmarks.hardening.libraries import DATA, plain_weights, reference
from spikeproof.adapters.foreign.loading import load_model
from spikeproof.cli.process import tune_allocator

# A plain network keeps nothing at ε = 0.1, under either attack.
EPS, ATTACK_STEPS, BATCH, BATCHES = 0.04, 5, 128, 5


def own_logits(name: str, model: nn.Module, x: Tensor) -> Tensor:
    """The library's usual loop."""
    steps, name = networks.STEPS, "snntorch" if name == "without_bias" else name
    for part in model.modules():
        for method in {"spikingjelly": ["reset"], "snntorch": ["reset_mem"], "sinabs": ["reset_states"]}.get(
            name, ()
        ):
            getattr(part, method, bool)()
    if name == "spikingjelly":
        return model(x.expand(steps, *x.shape)).mean(0)
    if name == "sinabs":
        return model(x.repeat_interleave(steps, 0)).unflatten(0, (-1, steps)).mean(1)
    if name == "snntorch":
        return sum(model(x) for _ in range(steps)) / steps
    if name == "norse":
        total, state = 0, None
        for _ in range(steps):
            logits, state = model(x, state)
            total = total + logits
        return total / steps
    return model(x)


def by_hand(logits_of: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    found = (x + EPS * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
    for _ in range(ATTACK_STEPS):
        (slope,) = torch.autograd.grad(F.cross_entropy(logits_of(found.requires_grad_()), y), found)
        found = (found.detach() + 2.5 * EPS / ATTACK_STEPS * slope.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
    return found


def in_turns(ways: dict[str, Callable], batches: list[tuple[Tensor, Tensor]]) -> tuple[dict, dict]:
    """Each way's median milliseconds for a batch, and what it gave for each."""
    times, given = {name: [] for name in ways}, {name: [] for name in ways}
    for batch in batches:
        for name, way in ways.items():
            started = time.process_time()
            given[name].append(way(*batch))
            times[name].append(time.process_time() - started)
    return {name: round(1000 * median(spent), 1) for name, spent in times.items()}, given


def measure(name: str, work: Path) -> dict:
    model, flags = load_model(reference(name), plain_weights(name, work)).model.eval(), networks.FLAGS[name]
    test, logits_of = spikeproof.load_data(DATA).test, partial(own_logits, name, model)
    rows = torch.randperm(len(test))[: BATCH * BATCHES]
    batches = [(test.take(part), test.labels[part]) for part in rows.split(BATCH)]
    adversary = spikeproof.Adversary(model, batches[0][0], EPS, f"pgd(steps={ATTACK_STEPS})", **flags)
    attack_ms, found = in_turns({"by hand": partial(by_hand, logits_of), "Adversary": adversary}, batches)
    with torch.no_grad():
        answers = {way: torch.cat([logits_of(x).argmax(1) for x in inputs]) for way, inputs in found.items()}
    left = {way: float((answer == test.labels[rows]).double().mean()) for way, answer in answers.items()}
    record = {
        "eps": EPS,
        "samples": len(rows),
        "attack_ms": attack_ms,
        "accuracy": left,
        "gradient": adversary.gradient,
    }
    optimizer = torch.optim.Adam(model.train().parameters(), 0.0)

    def step(logits: Callable, x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        F.cross_entropy(logits(x, y), y).backward()
        optimizer.step()

    with suppress(spikeproof.InputError):
        bounds = partial(spikeproof.Bounds(model, batches[0][0], **flags), eps=0.1)
        ways = {"plain": lambda x, _: logits_of(x), "bounds": bounds, "rates": partial(bounds, rates=True)}
        record["step_ms"] = in_turns({way: partial(step, logits) for way, logits in ways.items()}, batches)[0]
    return record


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=list(networks.FLAGS))
    arguments = parser.parse_args()
    tune_allocator()
    for name in arguments.names:
        torch.manual_seed(0)
        results.update("hardening/own-loop", {name: (found := measure(name, arguments.work))})
        print(name, found, flush=True)
