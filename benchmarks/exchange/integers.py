"""What integer weights and a portable file cost: `python -m benchmarks.exchange.integers RUN PORTABLE FOLDER`.

RUN is a run of the recipe `certified`, and PORTABLE one of `certified-portable` that started from it. The runs that
are fine-tuned to fewer bits are kept in the folder. Given only RUN, of other data, it measures that at 8 bits.
"""

import sys
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from benchmarks.exchange.readers import trial
from spikeproof.data.sampling import balanced_indices
from spikeproof.runs.run import Run

FINE_TUNING = {"epochs": 2, "learning_rate": 0.001, "ibp": {"rates": 0, "warmup": 0}}


@torch.no_grad()
def scores(run: Run, bits: int | None, x: torch.Tensor, y: torch.Tensor) -> dict:
    model = run.load(bits=bits)
    correct = torch.cat([model(batch).argmax(1) for batch in x.split(100)]) == y
    proved = spikeproof.certify(model, x, y, run.recipe.eps)
    return {"bits": bits, "clean": int(correct.sum()) / len(y), "certified": int(proved.sum()) / len(y)}


def other_data(folder: str) -> None:
    run = Run(folder)
    test = run.dataset().test
    chosen = balanced_indices(test.labels, 1000, 0)
    rows = [scores(run, bits, test.take(chosen), test.labels[chosen]) for bits in (None, 8)]
    found = {"data": run.facts.data, "eps": run.recipe.eps, "samples": len(chosen), "rounded": rows}
    results.update("exchange/integers", {"other_data": found})


def main(folder: str, portable_folder: str, work: str) -> None:
    run, portable = Run(folder), Run(portable_folder)
    test = run.dataset().test
    x, y = test.take(slice(None)), test.labels
    tuned = {
        n: spikeproof.train(Path(work, str(n)), "certified", init=run, bits=n, **FINE_TUNING) for n in (4, 3)
    }
    record = {
        "data": run.facts.data,
        "eps": run.recipe.eps,
        "samples": len(y),
        "epochs": {
            "certified": run.recipe.epochs,
            "portable": portable.recipe.epochs,
            "tuned": FINE_TUNING["epochs"],
        },
        "rounded": [scores(run, bits, x, y) for bits in (None, 8, 6, 4, 3)],
        "tuned": [scores(tuned[bits], bits, x, y) for bits in tuned],
        "portable": [scores(portable, bits, x, y) for bits in (None, 8)],
        "portable_file": trial(portable.load(bits=8), x, Path(work, "portable.nir")),
    }
    results.update("exchange/integers", record)


if __name__ == "__main__":
    (other_data if len(sys.argv) == 2 else main)(*sys.argv[1:])
