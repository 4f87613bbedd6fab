"""What integer weights and a portable file cost: `python -m benchmarks.exchange.integers RUN PORTABLE FOLDER`.

RUN is a run of the recipe `certified`, and PORTABLE one of `certified-portable` that started from it. The runs that
are fine-tuned to fewer bits are kept in the folder.
"""

import sys
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from benchmarks.exchange.readers import trial
from spikeproof.runs.run import Run

FINE_TUNING = {"epochs": 2, "learning_rate": 0.001, "ibp": {"rates": 0, "warmup": 0}}


@torch.no_grad()
def scores(run: Run, bits: int | None, x: torch.Tensor, y: torch.Tensor) -> dict:
    model = run.load(bits=bits)
    correct = torch.cat([model(batch).argmax(1) for batch in x.split(100)]) == y
    proved = spikeproof.certify(model, x, y, run.recipe.eps)
    return {"bits": bits, "clean": int(correct.sum()) / len(y), "certified": int(proved.sum()) / len(y)}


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
    results.write("exchange/integers", record)


if __name__ == "__main__":
    main(*sys.argv[1:])
