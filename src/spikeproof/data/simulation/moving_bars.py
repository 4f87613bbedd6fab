"""A simulated task in which only timing tells the classes apart: the direction in which a bar crosses a scene.

A pixel fires when the bar covers it and again when it is uncovered. How often it fires depends on the scene alone,
and the bar passes over every pixel, so the events summed over time are the same in every direction.
"""

from dataclasses import dataclass

import numpy as np

from spikeproof.data.events import Events, Framing

# Each class, with the bar's heading as (rows, columns).
HEADINGS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
DIRECTIONS = list(HEADINGS)
SENSOR = (16, 16)
MICROSECONDS = 100_000
# The numbers of each split's scenes. Scene n is crossed in direction n modulo 4.
SCENES = {"train": range(2000), "test": range(2000, 2400)}
# Each scene draws these from the ranges given.
WIDTH_IN_PIXELS = (2, 4)
SLANT = (-0.3, 0.3)
CROSSING_SHARE_OF_TIME = (0.5, 0.9)
EVENTS_PER_PIXEL_AND_EDGE = (0.15, 0.4)
NOISE_EVENTS_PER_PIXEL = 0.3


def record_bar(scene: int, direction: int) -> Events:
    """A bright or dark bar crosses the scene in `DIRECTIONS[direction]`, amid noise events at random times."""
    # Unlike a Generator's, these draws are the same in every version of NumPy, so stored runs keep their data.
    draws, pixels = np.random.RandomState(scene), np.arange(SENSOR[0] * SENSOR[1])
    width, slant, share, rate = (
        draws.uniform(*bounds)
        for bounds in (WIDTH_IN_PIXELS, SLANT, CROSSING_SHARE_OF_TIME, EVENTS_PER_PIXEL_AND_EDGE)
    )
    start, is_bright = draws.uniform(0, 1 - share), draws.random() < 0.5
    fired = pixels.repeat(draws.poisson(rate, len(pixels)))
    noise = pixels.repeat(draws.poisson(NOISE_EVENTS_PER_PIXEL, len(pixels)))

    down, right = HEADINGS[DIRECTIONS[direction]]
    row, column = np.divmod(pixels, SENSOR[1])
    way = (down + slant * right) * row + (right - slant * down) * column
    way -= way.min()
    covered, uncovered = (start + share * (way[fired] + lag) / (way.max() + width) for lag in (0, width))

    t = (np.concatenate([covered, uncovered, draws.random(len(noise))]) * MICROSECONDS).astype(np.int64)
    edges = np.repeat([is_bright, not is_bright], len(fired))
    p = np.concatenate([edges, draws.random(len(noise)) < 0.5])
    order = t.argsort(kind="stable")
    y, x = np.divmod(np.concatenate([fired, fired, noise])[order], SENSOR[1])
    return Events(t[order], x, y, p[order], SENSOR)


def label_of(scene: int) -> int:
    return scene % len(DIRECTIONS)


@dataclass(frozen=True)
class BarFrames:
    """Decodes a scene's number into the frames of its recording."""

    framing: Framing

    def __call__(self, scene: int) -> np.ndarray:
        return self.framing.compact(record_bar(scene, label_of(scene)), "A simulated recording")
