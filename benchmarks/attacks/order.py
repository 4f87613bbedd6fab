"""What each attack adds for its cost, on validation images: `python -m benchmarks.attacks.order [NETWORK...]`.

Every attack runs alone on the same samples. From the outcomes per sample follow what it adds after a short
opening attack, and the greedy order: always the attack that breaks most survivors per second.
"""

import sys

import torch
from torch import Tensor

from benchmarks.attacks.networks import Task, task
from benchmarks.attacks.trials import Trial, correct, describe, publish, trial

SAMPLES = 200
NETWORKS = ("fashion-relu", "fashion-lif", "fashion-converted")
OPENER = "sa-pgd(steps=30)"
ATTACKS = (
    "fgsm",
    "pgd7",
    "mi-fgsm",
    "pgd20",
    "cw20",
    OPENER,
    "sa-pgd",
    "sa-pgd(loss=ce)",
    *(f"sa-pgd(steps=20,toward={rank})" for rank in (1, 2, 3)),
    "apgd-ce(gradient=assg)",
    "apgd-dlr(gradient=assg)",
    "apgd-t(steps=20,gradient=assg)",
    "apgd-t(targets=3,gradient=assg)",
    "fab(targets=3,gradient=assg)",
    "square(queries=1000)",
)
GRADIENTS = ("model", "bptr", "rga", "hart:1", "pdsg", "arctan:4", "arctan:10", "assg:0.75", "assg:0.93")
ON_SPIKES = tuple(f"sa-pgd(steps=30,gradient={gradient})" for gradient in GRADIENTS)


def added(outcome: Trial, survivors: Tensor) -> dict:
    return {
        "broken": int((survivors & ~outcome.robust).sum()),
        "passes": int(outcome.passes[survivors].sum()),
        "seconds": round(outcome.seconds[survivors].sum().item(), 2),
    }


def greedy_order(trials: dict[str, Trial], survivors: Tensor) -> list[dict]:
    order = []
    while survivors.any():
        gains = {name: added(outcome, survivors) for name, outcome in trials.items()}
        name = max(gains, key=lambda name: gains[name]["broken"] / trials[name].seconds[survivors].sum())
        if not gains[name]["broken"]:
            break
        survivors = survivors & trials[name].robust
        order.append({"attack": name, **gains[name], "left": int(survivors.sum())})
    return order


def measure(network: Task) -> dict:
    names = ATTACKS if "relu" in network.name else ATTACKS + ON_SPIKES
    trials, clean = {name: trial(network, name) for name in names}, correct(network, network.x)
    attacks = {
        name: {
            "accuracy": outcome.accuracy,
            "alone": added(outcome, clean),
            "after_opener": added(outcome, trials[OPENER].robust),
        }
        for name, outcome in trials.items()
    }
    return {**describe(network), "opener": OPENER, "attacks": attacks, "order": greedy_order(trials, clean)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or NETWORKS:
        publish("attacks/order", name, measure(task(name, "validation", SAMPLES)))
