"""What a data set holds, from one pass over all of its samples."""

from collections import defaultdict
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from spikeproof import progress
from spikeproof.data.arrays import FRAMES
from spikeproof.data.dataset import Dataset, Split
from spikeproof.data.formats.images import Embedded
from spikeproof.data.formats.recordings import read_events
from spikeproof.data.leaks import fingerprints_of
from spikeproof.data.options import DataOptions
from spikeproof.data.preview.contact_sheet import draw_contact_sheet, sample_rows
from spikeproof.data.readers.recognize import SingleRecordingError
from spikeproof.data.readers.recordings import convention_for, framing_for
from spikeproof.data.sources import load

UNEVEN_RATIO = 10


def describe(source: str, options: DataOptions, sheet: Path | None) -> dict[str, Any]:
    """The summary of a data set or of one recording, with its contact sheet drawn to `sheet` if that is given."""
    try:
        dataset = load(source, options)
    except SingleRecordingError:
        summary, frames = _summarize_recording(Path(source).expanduser(), options)
        if sheet:
            draw_contact_sheet(summary["name"], [("", frames[None])], FRAMES, sheet)
        return summary
    summary = summarize(dataset)
    if sheet:
        draw_contact_sheet(dataset.name, sample_rows(dataset), dataset.form, sheet)
    return summary


def summarize(dataset: Dataset) -> dict[str, Any]:
    splits = {role: split for role, split in (("train", dataset.train), ("test", dataset.test)) if split}
    low, high, digests = np.inf, -np.inf, defaultdict(list)
    for role, split in splits.items():
        with progress.track(f"Reading the {role} set", len(split)) as advance:
            for x in split.inputs():
                low, high = min(low, float(x.min())), max(high, float(x.max()))
                digests[role].append(fingerprints_of(x))
                advance(len(x))
    counts = {
        role: split.labels.bincount(minlength=len(dataset.classes)).tolist() for role, split in splits.items()
    }
    leaked, warnings = _leaks(dataset, digests)
    warnings += [*dataset.doubts, *_imbalance(dataset.classes, counts)]
    return {
        "name": dataset.name,
        "train": len(dataset.train or ()),
        "test": len(dataset.test),
        "shape": list(dataset.shape),
        "kind": dataset.form.kind,
        "scaled": dataset.form.scaled,
        "classes": dataset.classes,
        "counts": counts,
        "range": [low, high],
        "split": dataset.split_name,
        "split_hash": dataset.split_hash,
        "data_hash": dataset.content_hash,
        "streamed": dataset.test.streamed,
        "leaked": leaked,
        "skipped": len(dataset.skipped),
        "faults": list(dataset.skipped),
        "notes": list(dataset.notes),
        "warnings": warnings,
    }


def _summarize_recording(path: Path, options: DataOptions) -> tuple[dict[str, Any], torch.Tensor]:
    events = read_events(path, convention_for(path, options))
    frames = framing_for(events.sensor or events.reach, options)(events, path)
    summary = {
        "name": path.name,
        "train": 0,
        "test": 1,
        "shape": list(frames.shape),
        "kind": "frames",
        "classes": [],
        "range": [int(frames.min()), int(frames.max())],
        "events": len(events),
        "on": int(events.p.sum()),
        "warnings": [],
    }
    return summary, torch.from_numpy(frames)


def _leaks(dataset: Dataset, digests: dict[str, list[np.ndarray]]) -> tuple[int, list[str]]:
    """The test samples whose every value equals a training sample's."""
    if dataset.train is None:
        return 0, []
    train, test = np.concatenate(digests["train"]), np.concatenate(digests["test"])
    leaked = np.flatnonzero(np.isin(test, train, kind="sort"))  # NumPy 2.0's other kind overflows on hashes.
    if not len(leaked):
        return 0, []
    twin = int(np.argmax(train == test[leaked[0]]))
    return len(leaked), [
        f"{len(leaked):,} test sample(s) appear in both splits, as exact duplicates of training samples, and this "
        f"leak inflates accuracy. The first: test {_call(dataset.test, int(leaked[0]))} is training "
        f"{_call(dataset.train, twin)}."
    ]


def _call(split: Split, index: int) -> str:
    source = split.store.sources[int(split.rows[index])] if split.store.sources else None
    is_file = isinstance(source, str | Embedded)
    return f"sample {index}" + (f" ({'/'.join(PurePath(str(source)).parts[-2:])})" if is_file else "")


def _imbalance(classes: list[str], counts: dict[str, list[int]]) -> list[str]:
    warnings = []
    for role, sizes in counts.items():
        if absent := [name for name, size in zip(classes, sizes, strict=True) if not size]:
            warnings.append(
                f"The {role} set has no samples of {len(absent)} class(es): {', '.join(absent[:5])}."
            )
        smallest, largest = min(filter(None, sizes)), max(sizes)
        if largest >= UNEVEN_RATIO * smallest:
            warnings.append(
                f"The {role} set is unbalanced: its classes have {smallest:,} to {largest:,} samples."
            )
    return warnings
