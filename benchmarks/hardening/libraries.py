"""`harden` with its defaults on a plainly trained convnet in each library, and with a hand-made neuron.

    python -m benchmarks.hardening.libraries WORK_FOLDER [NAME ...] [--samples N]

Writes results/hardening/libraries.json. Runs and audits are kept in the folder.
"""

import argparse
import time
from pathlib import Path

import spikeproof
from benchmarks import results
from benchmarks.hardening import networks
from spikeproof.cli.process import tune_allocator
from spikeproof.hardening.api import Hardening
from spikeproof.records.hardening import RUN
from spikeproof.runs.run import Run

DATA, EPS = "fashion-mini", 0.1
PLAIN = {"epochs": 3, "optimizer": "adamw", "learning_rate": 0.002, "batch_size": 128, "validation": 0.05}


def reference(name: str) -> str:
    return f"{networks.__name__}:{name}"


def plain_weights(name: str, work: Path) -> Path:
    """The same samples are held out as in the hardening."""
    # Norse's default neuron needs large currents.
    plain = PLAIN | ({"learning_rate": 0.02} if name == "norse" else {})
    run = spikeproof.train(
        work / name / "plain", data=DATA, model=reference(name), **plain, **networks.FLAGS[name]
    )
    return run.folder / "model.safetensors"


def summary(result: Hardening, started: float) -> dict:
    def figures(audit: object) -> dict:
        shares = {key: getattr(audit, key) for key in ("clean", "robust", "certified")}
        return {key: share and share.accuracy for key, share in shares.items()} | {"trusted": audit.trusted}

    return {
        "method": result.outcome.method,
        "epochs": Run(result.folder / RUN).recipe.epochs,
        "eps": result.outcome.threat.eps,
        "samples": result.after.samples,
        "before": figures(result.before),
        "after": figures(result.after),
        "processor_minutes": round((time.process_time() - started) / 60, 1),
    }


def measure(name: str, work: Path, samples: int | None) -> dict:
    weights, out = plain_weights(name, work), work / name / "hardened"
    if out.exists():
        raise SystemExit(f"{out} would be resumed, and its time not counted. Remove it.")
    started = time.process_time()
    return summary(
        spikeproof.harden(
            reference(name), DATA, EPS, weights=weights, out=out, samples=samples, **networks.FLAGS[name]
        ),
        started,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", default=list(networks.FLAGS))
    parser.add_argument("--samples", type=int, help="Of both audits.")
    arguments = parser.parse_args()
    tune_allocator()
    for name in arguments.names:
        results.update(
            "hardening/libraries", {name: (found := measure(name, arguments.work, arguments.samples))}
        )
        print(name, found, flush=True)
