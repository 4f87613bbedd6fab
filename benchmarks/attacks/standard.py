"""The standard level against pyautoattack and every single attack.

    python -m benchmarks.attacks.standard [NETWORK...]

It runs on test images. The audit is measured anew each time, and its rivals come from the cache.
"""

import sys
import time

import torch

from benchmarks.attacks.networks import Task, task
from benchmarks.attacks.peer import autoattack, summary
from benchmarks.attacks.trials import BATCH_SIZE, cached, correct, describe, publish, trial
from spikeproof.attacks.catalog import ATTACKS
from spikeproof.auditing.api import audit

SAMPLES = {"fashion-relu": 200, "cifar-relu": 200, "fashion-lif": 100, "cifar-converted": 200}
SINGLES = [name for name, attack in ATTACKS.items() if attack.bounded and "linf" in attack.norms]
# With their default, the training surrogate, these would be easy rivals.
WITH_ASSG = [f"{name}(gradient=assg)" for name in ("apgd-ce", "apgd-t")]


def level(network: Task, name: str) -> dict:
    # Loads the kernels, which is no part of the audit's time.
    audit(network.model, network.x[:2], network.y[:2], network.eps, attacks="fgsm")
    started = time.process_time()
    result = audit(network.model, network.x, network.y, network.eps, level=name, batch_size=BATCH_SIZE)
    seconds = time.process_time() - started
    assert result.adversarial.index.tolist() == list(range(len(network.x)))
    robust = correct(network, torch.from_numpy(result.adversarial.x))
    return {"robust": robust.tolist(), "seconds": seconds, "trusted": result.trusted}


def measure(network: Task) -> dict:
    peer = cached(network, "pyautoattack", lambda: autoattack(network))
    names = [] if "relu" in network.name else SINGLES + WITH_ASSG
    singles = {name: trial(network, name) for name in names}
    rivals = torch.stack(
        [torch.tensor(peer["robust"]), *(outcome.robust for outcome in singles.values())]
    ).all(0)
    standard = level(network, "standard")
    return {
        **describe(network),
        "standard": {**summary(standard), "trusted": standard["trusted"]},
        "pyautoattack": summary(peer),
        "singles": {name: outcome.summary() for name, outcome in singles.items()},
        "all_rivals_together": round(rivals.double().mean().item(), 4),
        "broken_only_by_rivals": int((torch.tensor(standard["robust"]) & ~rivals).sum()),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or SAMPLES:
        publish("attacks/standard", name, measure(task(name, "test", SAMPLES.get(name, 200))))
