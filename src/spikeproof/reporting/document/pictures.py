"""Inputs and signed maps as small PNG frames. A sample is [C, H, W], or [T, C, H, W] for event frames."""

import io
import math

import numpy as np
from PIL import Image

from spikeproof.reporting.document.plots import data_uri

MOST_FRAMES = 8
LONGEST_SIDE = 256
RED, BLUE = np.array([0.84, 0.30, 0.26]), np.array([0.22, 0.46, 0.80])


def shown_steps(steps: int) -> list[int]:
    """All the steps, or as many as fit, evenly spread."""
    return np.linspace(0, steps - 1, min(steps, MOST_FRAMES)).round().astype(int).tolist()


def input_frames(sample: np.ndarray, *, events: bool = False, peak: float = 1.0) -> list[str]:
    """An image as it is. Events on white: OFF blue and ON red, at full strength for a count of `peak`."""
    frames = _as_frames(sample) / peak
    if events:
        return [_png(_on_white(frame[-1], frame[0] if len(frame) > 1 else 0 * frame[0])) for frame in frames]
    return [_png(_as_rgb(frame)) for frame in frames]


def signed_frames(values: np.ndarray, peak: float | None = None) -> list[str]:
    """Each pixel's channel of largest magnitude: red where positive, blue where negative."""
    frames = _as_frames(values)
    strongest = np.take_along_axis(frames, np.abs(frames).argmax(1, keepdims=True), 1)[:, 0]
    scaled = strongest / (peak or np.abs(strongest).max() or 1.0)
    return [_png(_on_white(frame, -frame)) for frame in scaled]


def _as_frames(sample: np.ndarray) -> np.ndarray:
    """[T, C, H, W]. A flat sample is folded into a square."""
    sample = np.nan_to_num(np.asarray(sample, np.float32))
    if sample.ndim < 2:
        side = math.ceil(math.sqrt(sample.size))
        sample = np.pad(sample.ravel(), (0, side**2 - sample.size)).reshape(side, side)
    frames = sample.reshape(-1, *(1, *sample.shape)[-3:])
    return frames[shown_steps(len(frames))]


def _as_rgb(frame: np.ndarray) -> np.ndarray:
    if len(frame) != 3 and frame.shape[-1] in (1, 3):
        frame = frame.transpose(2, 0, 1)
    return np.moveaxis(frame if len(frame) == 3 else frame.mean(0, keepdims=True).repeat(3, 0), 0, -1)


def _on_white(red: np.ndarray, blue: np.ndarray) -> np.ndarray:
    return (1 - red.clip(0, 1)[..., None] * (1 - RED)) * (1 - blue.clip(0, 1)[..., None] * (1 - BLUE))


def _png(rgb: np.ndarray) -> str:
    image = Image.fromarray((rgb.clip(0, 1) * 255).round().astype(np.uint8))
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    content = io.BytesIO()
    image.save(content, "PNG")
    return data_uri(content.getvalue(), "image/png")
