"""Our attacks beside pyautoattack's, one by one: `python -m benchmarks.attacks.peer [NORM...]`."""

import sys
import time

import torch
from pyautoattack import AutoAttack

from benchmarks.attacks.networks import Task, task
from benchmarks.attacks.trials import BATCH_SIZE, cached, correct, describe, publish, trial

SAMPLES, TARGETS, QUERIES = 200, 2, 1000
BUDGETS = {"linf": 0.1, "l2": 1.0}
THEIR_NAMES = {
    "apgd-ce": "apgd-ce",
    f"apgd-t(targets={TARGETS})": "apgd-t",
    f"fab(targets={TARGETS})": "fab-t",
    f"square(queries={QUERIES})": "square",
}


def autoattack(network: Task, norm: str = "linf", only: str | None = None) -> dict:
    """The standard suite, or `only` one of its attacks with fewer targets and queries."""
    suite = AutoAttack(network.model, norm=norm.capitalize(), eps=network.eps, seed=0, version="standard")
    if only:
        suite.attacks_to_run, suite.square.n_queries = [only], QUERIES
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = TARGETS
    network.model.requires_grad_(False)
    started = time.process_time()
    x_adv, _ = suite.run_standard_evaluation(network.x, network.y, batch_size=BATCH_SIZE)
    seconds = time.process_time() - started
    return {"robust": correct(network, x_adv, norm).tolist(), "seconds": seconds}


def summary(outcome: dict) -> dict:
    robust = outcome["robust"]
    return {"accuracy": round(sum(robust) / len(robust), 4), "seconds": round(outcome["seconds"], 1)}


def compare(network: Task, norm: str, ours: str) -> dict:
    theirs = cached(
        network, f"pyautoattack {ours} {norm}", lambda: autoattack(network, norm, THEIR_NAMES[ours])
    )
    return {"ours": trial(network, ours, norm).summary(), "pyautoattack": summary(theirs)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for norm in sys.argv[1:] or BUDGETS:
        network = task("fashion-relu", "validation", SAMPLES)._replace(eps=BUDGETS[norm])
        attacks = {ours: compare(network, norm, ours) for ours in THEIR_NAMES}
        publish("attacks/peer", f"{network.name} {norm}", {**describe(network), "attacks": attacks})
