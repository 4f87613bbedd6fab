"""Training under noise and faults, on real N-MNIST recordings. Writes results/stress/nmnist.json.

    python -m benchmarks.stress.nmnist RECORDINGS WORK

The default settings of `conditions` were chosen on these validation recordings. To try others, add them to TRAININGS:
only the best on validation, and plain training, meet the test recordings.
"""

import sys
from pathlib import Path

import spikeproof
from benchmarks import results
from spikeproof import seeds
from spikeproof.conditions.catalog import disturbed
from spikeproof.conditions.sensor import Sensor
from spikeproof.opening import open_driven

SHARED = {"model": "spiking-convnet", "width": 0.5, "epochs": 15, "validation": 0.15, "gtc_batches": 0}
TRAININGS = {
    "plain": {},
    "default": {"defense": "conditions"},
}


def measured(run: Path, split: str, repeats: int) -> dict:
    opened, driven = open_driven(run, split=split)
    x, y = driven.dataset.test.take(slice(None)), driven.dataset.test.labels
    alone = spikeproof.stress(
        opened.model, x, y, conditions=["background=1", "mismatch=0.1"], repeats=repeats
    )
    noisy = disturbed(x, {"background": 1}, Sensor.of(driven.spec, x), 0, seeds.generator(0))
    both = spikeproof.stress(opened.model, noisy, y, conditions="mismatch=0.1", repeats=repeats)
    points = {name: sweep.points[0] for name, sweep in alone.conditions.items()}
    points = {"clean": alone.clean, **points, "both": both.conditions["mismatch"].points[0]}
    return {name: point.model_dump(include={"accuracy", "low", "high"}) for name, point in points.items()}


def main(recordings: str, work: Path) -> None:
    validation = {}
    for name, settings in TRAININGS.items():
        spikeproof.train(work / name, data=recordings, **SHARED, **settings)
        validation[name] = measured(work / name, "validation", 2)
        print(name, validation[name], flush=True)
    chosen = max(validation, key=lambda name: min(each["accuracy"] for each in validation[name].values()))
    test = {name: measured(work / name, "test", 5) for name in ("plain", chosen)}
    record = {
        "shared": SHARED,
        "trainings": TRAININGS,
        "validation": validation,
        "chosen": chosen,
        "test": test,
    }
    results.write("stress/nmnist", {"data": "N-MNIST (1,100 recordings)", **record})


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
