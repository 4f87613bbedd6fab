"""The time of a training step with CTRW's layer, as a multiple of the same step without it.

python -m benchmarks.ctrw.cost

Steps go through the updater that training uses, so the draw, its gradients and the projection all count.
"""

import statistics
import time

import torch

import spikeproof
from benchmarks import results
from spikeproof.attacks.threat import Threat
from spikeproof.cli.process import tune_allocator
from spikeproof.defenses.at import AdversarialTraining
from spikeproof.defenses.base import Step
from spikeproof.defenses.ctrw import Ctrw
from spikeproof.runs.recipe import Recipe
from spikeproof.training.update import Updater

SHAPE, BATCH = (3, 32, 32), 32
# The model, the steps of the inner attack, whether each time step has a draw, and the pairs of steps timed.
CASES = [
    ("resnet18", 0, False, 7),
    ("resnet20", 0, False, 25),
    ("resnet20", 10, False, 5),
    ("spiking-vgg11", 0, False, 7),
    ("spiking-convnet", 0, False, 25),
    ("spiking-convnet", 0, True, 25),
]


def timed_step(name, defenses):
    model = spikeproof.build(name, shape=SHAPE, classes=10)
    for defense in defenses:
        defense.modify(model)
    # At rate zero the update costs the same, and both networks keep equal weights.
    update, generator = Updater(Recipe(learning_rate=0), model, defenses), torch.Generator().manual_seed(0)
    x, y = torch.rand(BATCH, *SHAPE, generator=generator), torch.arange(BATCH) % 10

    def seconds():
        started = time.perf_counter()
        update(Step(model, x, x, y, Threat("linf", 8 / 255), generator))
        return time.perf_counter() - started

    seconds()
    return seconds


def compare(name, attack_steps, per_step, pairs):
    """The two steps take turns, so that drift hits both alike."""
    attack = [AdversarialTraining(steps=attack_steps)] if attack_steps else []
    without, with_layer = timed_step(name, attack), timed_step(name, [Ctrw(per_step=per_step), *attack])
    times = [(without(), with_layer()) for _ in range(pairs)]
    return {
        "model": name,
        "attack_steps": attack_steps,
        "per_step": per_step,
        "milliseconds_without": round(1000 * statistics.median(plain for plain, _ in times), 1),
        "ratio": round(statistics.median(noisy / plain for plain, noisy in times), 3),
    }


if __name__ == "__main__":
    tune_allocator()  # as `spikeproof train` does
    rows = [compare(*case) for case in CASES]
    setting = {"shape": SHAPE, "batch": BATCH, "threads": torch.get_num_threads(), "torch": torch.__version__}
    results.write("ctrw/cost", {"format": 1, **setting, "steps": rows})
    print(*rows, sep="\n")
