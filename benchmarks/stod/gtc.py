"""STOD's effect on GTC after five epochs on fashion-mini. Writes results/stod/gtc.json.

python -m benchmarks.stod.gtc WORK_FOLDER
"""

import sys
from pathlib import Path

import spikeproof
from benchmarks import results

SETTINGS = {"data": "fashion-mini", "model": "spiking-convnet", "width": 0.25, "epochs": 5}


def measure(work: Path, defense: str, seed: int) -> dict:
    run = spikeproof.train(work / f"{defense}-{seed}", defense=defense, seed=seed, **SETTINGS)
    last = run.metrics[-1]
    record = {
        "defense": defense,
        "seed": seed,
        "gtc": round(last.gtc, 3),
        "accuracy": round(last.accuracy, 3),
    }
    if defense == "stod":
        record["orthogonality_error"] = run.load().layers.stod.orthogonality_error()
    return record


if __name__ == "__main__":
    runs = [measure(Path(sys.argv[1]), defense, seed) for defense in ("none", "stod") for seed in range(3)]
    results.write("stod/gtc", {"settings": SETTINGS, "runs": runs})
