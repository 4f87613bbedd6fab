"""What the bounds cost: a training step through them, and an audit's try where nothing can be certified.

    python -m benchmarks.certified.cost

Writes results/certified/cost.json. It takes under a minute, and needs an idle machine.
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import spikeproof
from benchmarks import results
from benchmarks.speed.steps import interleaved
from spikeproof.auditing.cascade import certificates
from spikeproof.auditing.from_disk import audit_run
from spikeproof.cli.process import tune_allocator
from spikeproof.defenses.base import Step
from spikeproof.defenses.ibp import IntervalTraining
from spikeproof.runs.resolve import resolve
from spikeproof.training.update import Updater

ROUNDS = 7
AUDITED_SAMPLES = 200


def steps(name: str) -> dict[str, float]:
    """Milliseconds for a whole update of the recipe `certified` with the model `name`, and with no defense."""
    request = resolve("certified", {"model": name, "learning_rate": 0.0})
    recipe, data = request.recipe, request.dataset
    chosen = torch.linspace(0, len(data.train) - 1, recipe.batch_size).long()
    x, y = data.train.take(chosen), data.train.labels[chosen]
    ibp = IntervalTraining(**recipe.defense_settings["ibp"] | {"warmup": 0.0, "rates": 0.5})

    def update(defenses: list, progress: float) -> partial:
        model = spikeproof.build(name, shape=data.shape, classes=len(data.classes), **recipe.model_settings())
        step = Step(model, x, x, y, request.threat, torch.Generator(), progress=progress)
        return partial(Updater(recipe, model, defenses), step)

    kinds = {"plain": update([], 0), "spikes": update([ibp], 1), "rates": update([ibp.model_copy()], 0)}
    return interleaved(kinds, ROUNDS)


def hopeless_audit() -> dict:
    """Seconds for a `standard` audit of an undefended network, and for its try at a proof."""
    spent, prove_first = [], certificates._prove_first

    def timed(cascade: object) -> object:
        started = time.perf_counter()
        proof = prove_first(cascade)
        spent.append(time.perf_counter() - started)
        return proof

    with tempfile.TemporaryDirectory() as folder, patch.object(certificates, "_prove_first", timed):
        run = spikeproof.train(Path(folder) / "run", epochs=1, width=0.5, train_samples=2000)
        record = audit_run(run.folder, Path(folder) / "audit", eps=0.03, samples=AUDITED_SAMPLES).record
    assert record.certified is None
    return {"samples": record.samples, "audit": round(record.seconds, 2), "proof": round(sum(spent), 3)}


if __name__ == "__main__":
    tune_allocator()
    timings = {name: steps(name) for name in ("spiking-compact", "spiking-convnet")}
    record = {"threads": torch.get_num_threads(), "step_ms": timings, "audit_seconds": hopeless_audit()}
    results.write("certified/cost", record)
    print(record)
