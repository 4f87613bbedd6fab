"""pyautoattack's standard suite, as the rival of an audit."""

import time

from pyautoattack import AutoAttack

from benchmarks.attacks.networks import Task
from benchmarks.attacks.trials import correct

BATCH_SIZE = 64
BUDGETS = {"linf": 0.1, "l2": 1.0}


def autoattack(network: Task, norm: str = "linf") -> dict:
    suite = AutoAttack(network.model, norm=norm.capitalize(), eps=network.eps, seed=0, version="standard")
    network.model.requires_grad_(False)
    started = time.process_time()
    x_adv, _ = suite.run_standard_evaluation(network.x, network.y, batch_size=BATCH_SIZE)
    seconds = time.process_time() - started
    return {"robust": correct(network, x_adv, norm).tolist(), "seconds": seconds}


def summary(outcome: dict) -> dict:
    robust = outcome["robust"]
    return {"accuracy": round(sum(robust) / len(robust), 4), "seconds": round(outcome["seconds"], 1)}
