"""A picture of some samples of each class, as the model will get them."""

import io
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.arrays import Form
from spikeproof.data.dataset import Dataset
from spikeproof.data.storage.workers import thinned
from spikeproof.progress import printable
from spikeproof.records.outputs import write_output

MAX_CLASSES = 20
TILES_PER_ROW = 12
SERIES_PER_ROW = 4
INCHES_PER_TILE = 0.7
# OFF events are blue and ON events orange, which colour-blind readers can tell apart.
POLARITY_COLOURS = np.array([(0.2, 0.55, 1.0), (1.0, 0.6, 0.1)])

Rows = list[tuple[str, Tensor]]


def sample_rows(dataset: Dataset) -> Rows:
    """For each of the first classes, its name and a spread of its samples."""
    split = dataset.train or dataset.test
    per_row = max(1, TILES_PER_ROW // dataset.shape[0]) if dataset.events else TILES_PER_ROW
    per_row = per_row if _is_pictured(dataset.form, dataset.shape) else SERIES_PER_ROW
    return [
        (dataset.classes[label], split.take(thinned(torch.where(split.labels == label)[0].tolist(), per_row)))
        for label in split.labels.unique()[:MAX_CLASSES].tolist()
    ]


def draw_contact_sheet(title: str, rows: Rows, form: Form, out: Path) -> None:
    """Each row has images, recordings whose frames run from left to right, or else traces or rasters."""
    from matplotlib.figure import Figure  # Slow to import, and most summaries draw nothing.

    strips = [_strip(x, form) for _, x in rows] if _is_pictured(form, rows[0][1].shape[1:]) else []
    widest = max((strip.shape[1] / strip.shape[0] for strip in strips), default=TILES_PER_ROW)
    tile = INCHES_PER_TILE * max(1, TILES_PER_ROW / widest)
    figure = Figure((min(widest * tile, 40), len(rows) * tile * 1.06), dpi=130)
    panels = figure.subplots(len(rows), squeeze=False, gridspec_kw={"hspace": 0.06})[:, 0]
    for number, (panel, (name, x)) in enumerate(zip(panels, rows, strict=True)):
        if strips:
            panel.imshow(strips[number], interpolation="nearest")
            panel.set_xlim(-0.5, widest * len(strips[number]) - 0.5)
        else:
            _draw_series(panel, x.cpu().numpy(), form)
        panel.set(xticks=[], yticks=[], frame_on=False)
        panel.set_ylabel(printable(name)[:30], rotation=0, ha="right", va="center", parse_math=False)
    legend = "\nFrames run left to right. ON is orange, OFF is blue." if form.kind == "frames" else ""
    panels[0].set_title(printable(title) + legend, loc="left", fontsize=10, parse_math=False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # A script that the font lacks.
        figure.savefig(picture, format=out.suffix[1:].lower(), bbox_inches="tight")
    write_output(out, picture.getvalue())


def _is_pictured(form: Form, shape: tuple[int, ...]) -> bool:
    return form.kind in ("image", "frames") or (form.scaled and len(shape) == 1)


def _draw_series(panel: Any, x: np.ndarray, form: Form) -> None:
    """The samples side by side: a trace for each channel of a signal, or a raster of steps by features."""
    for place, sample in enumerate(x):
        if form.kind == "signal" or sample.ndim == 1:
            panel.plot(place + np.linspace(0, 0.95, sample.shape[-1]), sample.T, linewidth=0.6)
            panel.set_prop_cycle(None)
        else:
            raster = sample.reshape(len(sample), -1).T
            panel.imshow(
                raster, cmap="Greys", aspect="auto", origin="lower", extent=(place, place + 0.95, 0, 1)
            )
    panel.set_xlim(0, SERIES_PER_ROW)


def _strip(x: Tensor, form: Form) -> np.ndarray:
    """[H, width, 3]: the samples side by side, with a wider gap between recordings than between frames."""
    gap = math.ceil(x.shape[-1] / 28)
    if x.ndim != 5:
        x = x if form.range == (0, 1) else (x - x.min()) / (x.max() - x.min()).clamp_min(1e-30)
        return _side_by_side([_picture(image) for image in x.cpu().numpy()], gap)
    recordings = [[_glow(frame, sample) for frame in thinned(sample, 32)] for sample in x.cpu().numpy()]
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
