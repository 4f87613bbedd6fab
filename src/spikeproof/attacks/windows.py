"""Rectangles of pixels, placed separately for each sample."""

from typing import NamedTuple

import torch
from torch import Tensor


class Canvas(NamedTuple):
    """The last two axes of an input. Time and colour both count as channels; a vector is one row."""

    height: int
    width: int

    @classmethod
    def of(cls, x: Tensor) -> "Canvas":
        return cls(x.shape[-2] if x.ndim > 2 else 1, x.shape[-1])

    @property
    def pixels(self) -> int:
        return self.height * self.width

    def planes(self, x: Tensor) -> Tensor:
        """[N, ...] -> [N, channels, pixels]."""
        return x.reshape(len(x), -1, self.pixels)

    def window(self, share: float, least: int = 1) -> "Canvas":
        """A square over `share` of the pixels, stretched where the canvas is too narrow for it."""
        area = max(share * self.pixels, least**2)
        side = round(area**0.5)
        height = side if side <= self.width else round(area / self.width)
        width = side if side <= self.height else round(area / self.height)
        return Canvas(min(height, self.height), min(width, self.width))

    def place(self, window: "Canvas", uniform: Tensor) -> Tensor:
        """[n, 1, window pixels]: the window's pixel numbers, at a place chosen by `uniform` [n, 2]."""
        top = pick(uniform[:, 0], self.height - window.height + 1)
        left = pick(uniform[:, 1], self.width - window.width + 1)
        down, across = (torch.arange(size, device=uniform.device) for size in window)
        return (top * self.width + left)[:, None, None] + (down[:, None] * self.width + across).flatten()


def pick(uniform: Tensor, choices: int | Tensor) -> Tensor:
    """Noise on [0, 1) -> whole numbers below `choices`."""
    return (uniform * choices).long().clamp_max_(choices - 1)


def signs(uniform: Tensor) -> Tensor:
    return torch.where(uniform < 0.5, -1.0, 1.0)
