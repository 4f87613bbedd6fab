"""What integer weights and a portable file cost: `python -m benchmarks.exchange.integers FOLDER`.

The runs and the exports are kept in the folder.
"""

import subprocess
import sys
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from benchmarks.exchange.readers import trial
from spikeproof.runs.run import Run
from tests.graph.exchange.compiling import compiled
from tests.graph.exchange.networks import exported

EPS, RADIUS = 0.1, 26  # the same budget in levels
EPOCHS = {"certified": 24, "portable": 5, "tuned": 1}
FINE_TUNING = {"learning_rate": 0.001, "ibp": {"rates": 0, "warmup": 0}}


@torch.no_grad()
def answers(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([model(batch) for batch in x.split(100)]), spikeproof.certify(model, x, y, EPS)


def scores(run: Run, bits: int | None, x: torch.Tensor, y: torch.Tensor) -> dict:
    logits, proved = answers(run.load(bits=bits), x, y)
    correct = logits.argmax(1) == y
    return {"bits": bits, "clean": int(correct.sum()) / len(y), "certified": int(proved.sum()) / len(y)}


def c_file(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, folder: Path) -> dict:
    def sizes(flag: str) -> dict:
        subprocess.run(["gcc", "-std=c99", "-Os", flag, "-c", "net.c"], cwd=folder, check=True)
        text, data, zeroed = map(int, subprocess.check_output(["size", "net.o"], cwd=folder).split()[6:9])
        return {"rom": text + data, "ram": zeroed}

    exported(model, x[:2], folder / "net.c", overwrite=True)
    logits, proved = answers(model, x, y)
    _, verdicts, theirs = compiled(folder, "-O3")((x * 255).round(), y, "linf", RADIUS)
    return {
        "same_logits": int(torch.isclose(theirs, logits, rtol=1e-14, atol=0).all(1).sum()),
        "same_verdicts": int((verdicts == proved).sum()),
        "classifying": sizes("-DNET_NO_PROOF"),
        "proving": sizes("-UNET_NO_PROOF"),
    }


def main(folder: Path) -> None:
    def train(name: str, recipe: str, **keys: object) -> Run:
        return spikeproof.train(folder / name, recipe, epochs=EPOCHS[name], eps=EPS, gtc_batches=0, **keys)

    run = train("certified", "certified")
    portable = train("portable", "certified-portable", init=run)
    tuned = train("tuned", "certified", init=run, bits=4, **FINE_TUNING)
    test = run.dataset().test
    x, y = test.take(slice(None)), test.labels
    record = {
        "data": run.facts.data,
        "eps": EPS,
        "samples": len(y),
        "epochs": EPOCHS,
        "rounded": [scores(run, bits, x, y) for bits in (None, 8, 6, 4)],
        "tuned": [scores(tuned, 4, x, y)],
        "portable": [scores(portable, 8, x, y)],
        "portable_file": trial(portable.load(bits=8), x, folder / "portable.nir"),
        "c_file": c_file(run.load(bits=8), x, y, folder),
    }
    results.write("exchange/integers", record)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
