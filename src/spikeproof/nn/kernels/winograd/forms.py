"""Two ways to compute a padded 3×3 convolution with a quarter of its multiplications, and where each pays.

Along one axis, a tile's outputs are `outputs`·((`weights`·w) ⊙ (`inputs`·x)). Each entry of the product in
the middle is a position. At a position the channels are summed, which makes one matrix product for all tiles.
"""

import math
from typing import NamedTuple

import numpy as np

Matrix = tuple[tuple[float, ...], ...]

CHANNEL_GROUP = 16  # floats in a cache line


class Transform(NamedTuple):
    """Between tiles of `side` pixels, which lie `tile` pixels apart, and their positions."""

    matrix: Matrix
    tile: int
    to_positions: bool

    @property
    def side(self) -> int:
        return len(self.matrix[0] if self.to_positions else self.matrix)

    @property
    def positions(self) -> int:
        return len(self.matrix if self.to_positions else self.matrix[0]) ** 2

    @property
    def adds(self) -> bool:
        """Tiles that overlap are summed into the image."""
        return not self.to_positions and self.side > self.tile

    def transposed(self) -> "Transform":
        return Transform(tuple(zip(*self.matrix, strict=True)), self.tile, not self.to_positions)


class WinogradForm(NamedTuple):
    inputs: Matrix
    weights: Matrix
    outputs: Matrix

    @property
    def tile(self) -> int:
        """The side of a tile of outputs."""
        return len(self.outputs)

    @property
    def positions(self) -> int:
        return len(self.inputs) ** 2

    def transforms(self) -> tuple[Transform, Transform, Transform, Transform]:
        """Into the positions and out of them, in the forward pass and then in the backward pass."""
        into, out_of = Transform(self.inputs, self.tile, True), Transform(self.outputs, self.tile, False)
        return into, out_of, out_of.transposed(), into.transposed()

    def weight_transforms(self) -> tuple[Transform, Transform]:
        """From a 3×3 filter to its positions, and their gradient back to it."""
        into = Transform(self.weights, 3, True)
        return into, into.transposed()

    def tiles(self, height: int, width: int) -> int:
        return math.ceil(height / self.tile) * math.ceil(width / self.tile)


def _interpolating(*points: float) -> WinogradForm:
    """F(4, 3) of Lavin and Gray (2016), from five points and infinity."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    # A row of `inputs` holds the polynomial whose roots are the other points.
    others = [[other for other in points if other != point] for point in (*points, math.inf)]
    inputs = np.array([np.pad(np.poly(roots)[::-1], (0, 5 - len(roots))) for roots in others])
    weights = powers(3) / np.diag(inputs @ powers(6).T)[:, None]
    return WinogradForm(*(tuple(map(tuple, m.round(12).tolist())) for m in (inputs, weights, powers(4).T)))


# These points magnify rounding less than half as much as the usual 0, ±1 and ±2, which lets bfloat16 serve.
FOUR_BY_FOUR = _interpolating(0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
# A whole 2×2 image. The padding leaves y₀ = w₁x₀ + w₂x₁ and y₁ = w₀x₀ + w₁x₁, which share w₁(x₀ + x₁).
TWO_BY_TWO = WinogradForm(
    inputs=((1, 1), (0, 1), (1, 0)),
    weights=((0, 1, 0), (0, -1, 1), (1, -1, 0)),
    outputs=((1, 1, 0), (1, 0, 1)),
)
FORMS = (FOUR_BY_FOUR, TWO_BY_TWO)


def form_for(
    images: int, inputs: int, outputs: int, height: int, width: int, kept: bool = False
) -> WinogradForm | None:
    """The form that beats the direct sum, if one does. The shape alone decides, so a seed gives one result.

    With `kept`, the weights' transform serves many calls, while the direct sum rearranges them at each.
    """
    form = TWO_BY_TWO if max(height, width) <= 2 else FOUR_BY_FOUR
    tiles = form.tiles(height, width)
    whole_lines = inputs % CHANNEL_GROUP == outputs % CHANNEL_GROUP == 0
    mostly_inside = 2 * height * width >= tiles * form.tile**2
    # The weights' transform and the calls around the kernels cost the same for any number of tiles.
    pays = images * tiles >= (4 if kept else 32) and images * height * width * inputs * outputs >= 2**19
    return form if whole_lines and mostly_inside and pays else None
