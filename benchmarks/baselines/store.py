"""Keep a finished run under results/runs/, without the runs that it trained on the way.

    python -m benchmarks.baselines.store RUN [--nir]

The folder must have the name of its recipe. To save room, its layers' weights are kept in float16. With --nir it
is kept as its export, which is compressed and so suits a sparse network.
This starts results/baselines/NAME.json anew, for `check` to fill.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import results
from spikeproof.hashing import file_digest
from spikeproof.opening import NO_FLAGS, open_target
from spikeproof.records import run as files
from spikeproof.records.atomic import write_text
from spikeproof.records.weights import read_tensors, write_tensors
from spikeproof.runs.run import Run


def stored(name: str) -> Path:
    folder = results.FOLDER / "runs" / name
    return folder if folder.exists() else folder.with_suffix(".nir")


def store(folder: Path, as_nir: bool = False) -> None:
    run, home = Run(folder), results.FOLDER / "runs" / folder.name
    if not run.finished:
        raise SystemExit(f"{folder} has not finished training.")
    if stored(folder.name).exists():
        raise SystemExit(f"{stored(folder.name)} exists. Remove it, and its audits, to keep another run.")
    home.parent.mkdir(parents=True, exist_ok=True)
    if as_nir:
        export = ["export", folder, "--out", home.with_suffix(".nir")]
        subprocess.run([sys.executable, "-m", "spikeproof", *export], check=True)
    else:
        _copy(run, home)
    epochs = [epoch for path in folder.rglob(files.METRICS) for epoch in files.read_metrics(path.parent)]
    record = {
        "data": run.facts.data,
        "shape": run.facts.shape,
        "eps": run.recipe.eps,
        "bits": run.recipe.bits,
        **identity(stored(folder.name), run.facts.shape),
        "training": {
            "epochs": sum(epoch.epoch > 0 for epoch in epochs),
            "seconds": round(sum(epoch.seconds for epoch in epochs)),
        },
    }
    results.write(f"baselines/{folder.name}", record)


def _copy(run: Run, home: Path) -> None:
    # The data's path means nothing on another machine.
    run.recipe.data = Path(run.recipe.data).name
    home.mkdir()
    write_text(home / files.RECIPE, run.recipe.as_toml())
    for name in (files.FACTS, files.METRICS, files.SEEN):
        shutil.copyfile(run.folder / name, home / name)
    weights, _ = read_tensors(run.folder / files.WEIGHTS)
    halved = {key: t.half() for key, t in weights.items() if key.endswith("weight") and t.ndim > 1}
    write_tensors(home / files.WEIGHTS, weights | halved)


@torch.no_grad()
def identity(kept: Path, shape: tuple[int, ...]) -> dict:
    """The weights' hash, and an answer that later versions must give too and that needs no data."""
    noise = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    logits = open_target(kept, None, NO_FLAGS, {}, ()).model(noise)[0]
    return {
        "weights": file_digest(kept / files.WEIGHTS if kept.is_dir() else kept),
        "logits_on_noise": [round(logit, 3) for logit in logits.tolist()],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.baselines.store", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--nir", action="store_true")
    given = parser.parse_args()
    store(given.run, given.nir)
