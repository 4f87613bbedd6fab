"""What the faster products are worth to a whole `standard` audit on CIFAR-10.

    python -m benchmarks.speed.audit WORK FOLDER [NETWORK...]

FOLDER holds the images. The networks are trained briefly and kept in WORK. Seconds are the CPU time of one thread.
"""

import argparse
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import spikeproof
from benchmarks import results
from benchmarks.audit.families import Task
from benchmarks.audit.truth import audited, summary
from spikeproof.cli.process import tune_allocator
from spikeproof.data.sampling import balanced_indices
from spikeproof.nn import faster
from spikeproof.nn.kernels import processor

RECORD = "speed/audit"
BRIEF = {"epochs": 1, "train_samples": 6400, "validation": 0.03, "precision": "bfloat16", "gtc_batches": 1}
# Each network's number of test images, and its training. At these ε about half of the right answers withstand.
NETWORKS = {
    "spiking-convnet": (256, {"eps": 2 / 255, "defense": "at", "at": {"steps": 1}}),
    "spiking-vgg11": (40, {"eps": 1 / 255, "learning_rate": 0.02}),
}
# The products that the search may use: PyTorch's own, ours in float32, and ours with bfloat16 gradients.
_WITHOUT_BFLOAT16 = partial(patch.object, processor, "multiplies_bfloat16", lambda: False)
SIDES = {
    "direct": (_WITHOUT_BFLOAT16, partial(patch.object, faster, "_takes", lambda *_: False)),
    "float32": (_WITHOUT_BFLOAT16, nullcontext),
    **({"bfloat16": (nullcontext, nullcontext)} if processor.multiplies_bfloat16() else {}),
}


def prepared(work: Path, folder: Path, name: str) -> Task:
    samples, settings = NETWORKS[name]
    if not (work / name / "model.safetensors").exists():
        spikeproof.train(work / name, data=str(folder), model=name, device="cpu", **BRIEF, **settings)
    test = spikeproof.load_data(str(folder)).test
    chosen = balanced_indices(test.labels, samples, 0)
    return Task(
        spikeproof.load(work / name), test.take(chosen), test.labels[chosen], {"eps": settings["eps"]}
    )


def measure(task: Task) -> dict:
    # Loads the kernels, which is no part of an audit's time.
    warm_up = task._replace(x=task.x[:4], y=task.model(task.x[:4]).argmax(1), options={"eps": 0.5})
    found = {}
    for side, (types, forms) in SIDES.items():
        with types(), forms():
            audited(warm_up, level="quick")
            found[side] = summary([audited(task)])
        print(side, found[side], flush=True)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.speed.audit", description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(NETWORKS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks) - set(NETWORKS):
        parser.error(f"There is no network {unknown.pop()}.")
    tune_allocator()
    torch.set_num_threads(1)
    for network in arguments.networks or NETWORKS:
        results.update(RECORD, {network: measure(prepared(arguments.work, arguments.folder, network))})
