"""The standard level against pyautoattack's standard suite, in L∞ and L2.

    python -m benchmarks.attacks.standard [NETWORK...]

It runs on test images. The audit is measured anew each time, and its rival comes from the cache.
"""

import sys
import time

import torch

from benchmarks.attacks.networks import Task, task
from benchmarks.attacks.peer import BUDGETS, autoattack, summary
from benchmarks.attacks.trials import cached, correct, describe, publish
from spikeproof.auditing.api import audit

SAMPLES = {"fashion-relu": {"linf": 100, "l2": 20}, "fashion-lif": {"linf": 50, "l2": 20}}


def level(network: Task, norm: str) -> dict:
    # Loads the kernels, which is no part of the audit's time.
    audit(network.model, network.x[:2], network.y[:2], network.eps, attacks="fgsm")
    started = time.process_time()
    result = audit(network.model, network.x, network.y, network.eps, norm=norm)
    seconds = time.process_time() - started
    assert result.adversarial.index.tolist() == list(range(len(network.x)))
    robust = correct(network, torch.from_numpy(result.adversarial.x), norm)
    return {"robust": robust.tolist(), "seconds": seconds, "trusted": result.trusted}


def measure(network: Task, norm: str) -> dict:
    peer = cached(network, f"pyautoattack {norm}", lambda: autoattack(network, norm))
    standard = level(network, norm)
    return {
        **describe(network),
        "standard": {**summary(standard), "trusted": standard["trusted"]},
        "pyautoattack": summary(peer),
        "broken_only_by_peer": int((torch.tensor(standard["robust"]) & ~torch.tensor(peer["robust"])).sum()),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or SAMPLES:
        for norm, eps in BUDGETS.items():
            network = task(name, "test", SAMPLES.get(name, {}).get(norm, 100))
            network = network if norm == "linf" else network._replace(eps=eps)
            publish("attacks/standard", f"{name} {norm}", measure(network, norm))
