"""Keep a finished run under results/runs/, without the runs that it trained on the way.

    python -m benchmarks.baselines.store RUN

The folder must have the name of its recipe. It starts results/baselines/NAME.json anew, for `check` to fill.
"""

import argparse
import shutil
from pathlib import Path

import torch

from benchmarks import results
from spikeproof.records import run as files
from spikeproof.records.atomic import write_text
from spikeproof.runs.run import Run


def store(folder: Path) -> None:
    run, home = Run(folder), results.FOLDER / "runs" / folder.name
    if not run.finished:
        raise SystemExit(f"{folder} has not finished training.")
    # The data's path means nothing on another machine.
    run.recipe.data = Path(run.recipe.data).name
    home.mkdir(parents=True, exist_ok=True)
    write_text(home / files.RECIPE, run.recipe.as_toml())
    for name in (files.FACTS, files.METRICS, files.WEIGHTS, files.SEEN):
        shutil.copyfile(folder / name, home / name)
    epochs = [epoch for path in folder.rglob(files.METRICS) for epoch in files.read_metrics(path.parent)]
    training = {
        "epochs": sum(epoch.epoch > 0 for epoch in epochs),
        "seconds": round(sum(epoch.seconds for epoch in epochs)),
    }
    identity = {"weights": files.weights_hash(home), "logits_on_noise": logits_on_noise(run)}
    results.write(f"baselines/{folder.name}", {"data": run.facts.data, **identity, "training": training})


@torch.no_grad()
def logits_on_noise(run: Run) -> list[float]:
    """An answer that later versions must give too, and that needs no data."""
    noise = torch.rand(1, *run.facts.shape, generator=torch.Generator().manual_seed(0))
    return [round(logit, 3) for logit in run.load()(noise)[0].tolist()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.baselines.store", description=__doc__)
    parser.add_argument("run", type=Path)
    store(parser.parse_args().run)
