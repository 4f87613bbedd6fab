"""Writing simulated recordings as class folders that `load` reads."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spikeproof import progress
from spikeproof.data.dataset import Dataset
from spikeproof.data.events import Events
from spikeproof.data.named.sets import MOVING_BARS
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.recognize import SIMULATED_MARKER
from spikeproof.data.sampling import balanced_indices
from spikeproof.data.simulation import moving_bars
from spikeproof.data.simulation.saccades import simulate
from spikeproof.data.sources import load
from spikeproof.errors import InputError
from spikeproof.records.atomic import write_text

# A file's path within the folder, and its events.
Recordings = Iterator[tuple[str, Events]]


def write_recordings(
    source: str,
    out: Path,
    options: DataOptions | None = None,
    train: int = sys.maxsize,
    test: int = sys.maxsize,
) -> None:
    """Write up to `train` and `test` class-balanced recordings as out/<split>/<class>/<number>.npz.

    `source` is `moving-bars`, or any set of still images, which an ideal sensor then moves over.
    """
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder.")
    counts = {"train": train, "test": test}
    if source == MOVING_BARS:
        origin, recordings = "bars that cross a scene", _of_bars(counts)
    else:
        dataset = load("fashion-mini" if source == "fashion-mini-events" else source, options)
        if dataset.form.kind != "image" or dataset.form.range != (0, 1):
            raise InputError(
                f"{dataset.name} has samples of shape {list(dataset.shape)}. Recordings are simulated from still "
                f"images in [0, 1], or from {MOVING_BARS}."
            )
        origin, recordings = (
            f"an ideal sensor moved over the images of {dataset.name}",
            _of_images(dataset, counts),
        )
    write_text(out / SIMULATED_MARKER, f"Simulated events: {origin}. No camera recorded them.\n")
    for name, events in recordings:
        t, x, y = events.t.astype(np.uint32), events.x.astype(np.uint16), events.y.astype(np.uint16)
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(out / name, t=t, x=x, y=y, p=events.p, sensor=np.array(events.sensor))


def _of_bars(counts: dict[str, int]) -> Recordings:
    for role, scenes in moving_bars.SCENES.items():
        for scene in scenes[: counts[role]]:
            label = moving_bars.label_of(scene)
            yield (
                f"{role}/{moving_bars.DIRECTIONS[label]}/{scene:07}.npz",
                moving_bars.record_bar(scene, label),
            )


def _of_images(dataset: Dataset, counts: dict[str, int]) -> Recordings:
    digits = len(str(len(dataset.classes) - 1))
    for role, split in (("train", dataset.train), ("test", dataset.test)):
        if split is None:
            continue
        chosen = balanced_indices(split.labels, counts[role], seed=0).tolist()
        with progress.track(f"Recording the {role} set", len(chosen)) as advance:
            for index in chosen:
                label = int(split.labels[index])
                # The number in front keeps the classes in their order.
                folder = f"{label:0{digits}}-" + re.sub(r"[^\w-]+", "-", dataset.classes[label])
                yield f"{role}/{folder}/{index:07}.npz", simulate(split.take([index])[0].numpy())
                advance(1)
