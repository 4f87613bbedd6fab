"""Simulated event recordings: an ideal sensor that moves over a still image. No camera was involved."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from spikeproof.data.events import Events, Framing

# Three saccades around a triangle, 100 ms each, as N-MNIST was recorded. Corners are (row, column) offsets.
CORNERS = np.array([(-1.0, -1.0), (1.0, 0.0), (-1.0, 1.0), (-1.0, -1.0)])
MICROSECONDS_PER_SACCADE = 100_000
VIEWS_PER_SACCADE = 4
CONTRAST_THRESHOLD = 0.4
DARK_LEVEL = 0.1
LUMA = np.array([0.299, 0.587, 0.114])


def simulate(image: np.ndarray) -> Events:
    """image: [C, H, W] in [0, 1]. A pixel fires whenever its log brightness has moved by the threshold."""
    grey = np.tensordot(LUMA, image, 1) if len(image) == 3 else image.mean(0, dtype=np.float64)
    levels = np.log(_views(grey) + DARK_LEVEL).reshape(-1, grey.size) / CONTRAST_THRESHOLD
    remembered = levels.copy()
    for view in range(1, len(levels)):
        remembered[view] = remembered[view - 1] + np.trunc(levels[view] - remembered[view - 1])
    fired = np.diff(remembered, axis=0).round().astype(np.int64).ravel()
    # A cell is one pixel between two views. Its n-th event comes when the brightness has moved by n.
    cell = np.repeat(np.arange(fired.size), abs(fired))
    nth = np.arange(len(cell)) - np.searchsorted(cell, cell) + 1
    crossed = remembered.ravel()[cell] + np.sign(fired[cell]) * nth
    before, after = levels.ravel()[cell], levels.ravel()[cell + grey.size]
    share = ((crossed - before) / np.where(after == before, 1, after - before)).clip(0, 1)
    t = ((cell // grey.size + share) * MICROSECONDS_PER_SACCADE / VIEWS_PER_SACCADE).astype(np.int64)
    order = t.argsort(kind="stable")
    y, x = np.divmod(cell[order] % grey.size, grey.shape[1])
    return Events(t[order], x, y, fired[cell[order]] > 0, (grey.shape[0], grey.shape[1]))


@dataclass(frozen=True)
class SimulatedFrames:
    """Decodes the bytes of a grey image into the frames of its simulated recording."""

    framing: Framing

    def __call__(self, pixels: bytes) -> np.ndarray:
        image = np.frombuffer(pixels, np.uint8).reshape(1, *self.framing.sensor)
        return self.framing.compact(simulate(image / 255), "A simulated recording")


def _views(grey: np.ndarray) -> np.ndarray:
    """[views, H, W]: the image as seen from each point of the path, interpolated bilinearly."""
    return _shifts(grey.shape[0], axis=0) @ grey @ _shifts(grey.shape[1], axis=1).transpose(0, 2, 1)


@lru_cache(8)
def _shifts(length: int, axis: int) -> np.ndarray:
    """[views, length, length]: for each point of the path, the matrix that shifts one axis to it."""
    legs = [np.linspace(a, b, VIEWS_PER_SACCADE, endpoint=False) for a, b in pairwise(CORNERS[:, axis])]
    offsets = np.concatenate([*legs, CORNERS[-1:, axis]])
    seen = (np.arange(length) + offsets[:, None]).clip(0, length - 1)
    return (1 - abs(seen[..., None] - np.arange(length))).clip(min=0)
