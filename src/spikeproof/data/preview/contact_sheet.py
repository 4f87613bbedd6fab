"""A picture of some samples of each class, as the model will get them."""

import math
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.dataset import Dataset
from spikeproof.data.storage.workers import spread
from spikeproof.progress import printable
from spikeproof.records.atomic import replacing

MAX_CLASSES = 20
TILES_PER_ROW = 12
INCHES_PER_TILE = 0.7
# OFF events are blue and ON events orange, which colour-blind readers can tell apart.
POLARITY_COLOURS = np.array([(0.2, 0.55, 1.0), (1.0, 0.6, 0.1)])

Rows = list[tuple[str, Tensor]]


def sample_rows(dataset: Dataset) -> Rows:
    """For each of the first classes, its name and a spread of its samples."""
    split = dataset.train or dataset.test
    per_row = max(1, TILES_PER_ROW // dataset.shape[0]) if dataset.events else TILES_PER_ROW
    return [
        (dataset.classes[label], split.take(spread(torch.where(split.labels == label)[0].tolist(), per_row)))
        for label in split.labels.unique()[:MAX_CLASSES].tolist()
    ]


def draw_contact_sheet(title: str, rows: Rows, out: Path) -> None:
    """Each row has images [n, C, H, W], or recordings [n, T, 2, H, W] whose frames run from left to right."""
    from matplotlib.figure import Figure  # Slow to import, and most summaries draw nothing.

    strips = [_strip(x) for _, x in rows]
    widest = max(strip.shape[1] / strip.shape[0] for strip in strips)
    tile = INCHES_PER_TILE * max(1, TILES_PER_ROW / widest)
    figure = Figure((min(widest * tile, 40), len(rows) * tile * 1.06), dpi=130)
    panels = figure.subplots(len(rows), squeeze=False, gridspec_kw={"hspace": 0.06})[:, 0]
    for panel, (name, _), strip in zip(panels, rows, strips, strict=True):
        panel.imshow(strip, interpolation="nearest")
        panel.set(xticks=[], yticks=[], frame_on=False, xlim=(-0.5, widest * len(strip) - 0.5))
        panel.set_ylabel(printable(name)[:30], rotation=0, ha="right", va="center", parse_math=False)
    legend = "\nFrames run left to right. ON is orange, OFF is blue." if rows[0][1].ndim == 5 else ""
    panels[0].set_title(printable(title) + legend, loc="left", fontsize=10, parse_math=False)
    with replacing(out) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # A script that the font lacks.
        figure.savefig(scratch, format=out.suffix[1:].lower(), bbox_inches="tight")


def _strip(x: Tensor) -> np.ndarray:
    """[H, width, 3]: the samples side by side, with a wider gap between recordings than between frames."""
    gap = math.ceil(x.shape[-1] / 28)
    if x.ndim != 5:
        return _side_by_side([_picture(image) for image in x.cpu().numpy()], gap)
    recordings = [[_glow(frame, sample) for frame in spread(sample, 32)] for sample in x.cpu().numpy()]
    return _side_by_side([_side_by_side(frames, gap) for frames in recordings], 6 * gap)


def _picture(image: np.ndarray) -> np.ndarray:
    planes = image.reshape(1, 1, -1) if image.ndim == 1 else image
    return (planes if len(planes) == 3 else planes.mean(0, keepdims=True).repeat(3, 0)).transpose(1, 2, 0)


def _glow(frame: np.ndarray, recording: np.ndarray) -> np.ndarray:
    """Full brightness is a high quantile of the recording's counts, so that a hot pixel dims nothing."""
    full = np.quantile(recording[recording > 0], 0.95) if recording.any() else 1
    if len(frame) != 2:
        return _picture((frame / full).clip(0, 1))
    return np.tensordot(frame / full, POLARITY_COLOURS, (0, 0)).clip(0, 1)


def _side_by_side(tiles: list[np.ndarray], gap: int) -> np.ndarray:
    white = np.ones((len(tiles[0]), gap, 3))
    return np.concatenate([part for tile in tiles for part in (tile, white)][:-1], axis=1)
