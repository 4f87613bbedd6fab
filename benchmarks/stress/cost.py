"""A whole stress test's processor time beside a quick audit's, on the same samples. Writes results/stress/cost.json.

python -m benchmarks.stress.cost WORK
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import spikeproof
from benchmarks import results
from spikeproof.opening import open_driven

SAMPLES = 100
# An undefended network is the hard case, since its audit ends as soon as every sample has fallen.
NETWORKS = {
    "Undefended images": ({"data": "fashion-mini", "epochs": 2, "train_samples": 1000}, {"eps": 0.1}),
    "Undefended images, small ε": (
        {"data": "fashion-mini", "epochs": 2, "train_samples": 1000},
        {"eps": 0.01},
    ),
    "Undefended events": ({"data": "moving-bars", "epochs": 3}, {"eps": 20, "norm": "l0"}),
}


def seconds(work: Callable[..., object]) -> float:
    """After a first call on a few samples, which loads the kernels."""
    work(samples=2)
    start = time.process_time()
    work(samples=SAMPLES)
    return round(time.process_time() - start, 2)


def main(work: Path) -> None:
    found = {}
    for name, (training, threat) in NETWORKS.items():
        run = spikeproof.train(work / training["data"], width=0.25, gtc_batches=0, **training)
        opened, driven = open_driven(run.folder)
        given = (opened.model, driven.dataset.test.take(slice(None)), driven.dataset.test.labels)
        found[name] = {
            "stress": seconds(partial(spikeproof.stress, *given)),
            "audit": seconds(partial(spikeproof.audit, *given, level="quick", **threat)),
        }
        print(name, found[name], flush=True)
    results.write("stress/cost", {"samples": SAMPLES, "seconds": found})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
