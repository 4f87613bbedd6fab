"""The top eigenvalue of a symmetric matrix that is known only by its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MOST_PRODUCTS = 100
TOLERANCE = 1e-3


class Estimate(NamedTuple):
    value: float
    converged: bool


def power_iteration(
    product: Callable[[Tensor], Tensor], start: Tensor, *, magnitude: bool = False
) -> Estimate:
    """The largest eigenvalue, or with `magnitude` the spectral norm.

    The iterates follow Lanczos' recurrence. Plain repeated products would find a negative eigenvalue that
    is larger in size, and would not settle on the ± pairs that a network's Hessian has.
    """
    vector, previous = start / start.norm(), torch.zeros_like(start)
    diagonal: list[float] = []
    beside = [0.0]
    for _ in range(MOST_PRODUCTS):
        image = product(vector) - beside[-1] * previous
        diagonal.append(float(image @ vector))
        image -= diagonal[-1] * vector
        beside.append(_length(image))
        values, vectors = torch.linalg.eigh(_tridiagonal(diagonal, beside[1:-1]))
        ends, radius = [0, -1] if magnitude else [-1], float(values.abs().max())
        value = radius if magnitude else float(values[-1])
        # Some eigenvalue lies within this distance of each estimate.
        residual = beside[-1] * float(vectors[-1, ends].abs().max())
        if residual <= TOLERANCE * max(abs(value), 1e-3 * radius):
            return Estimate(value, True)
        vector, previous = image / beside[-1], vector
    return Estimate(value, False)


def _length(vector: Tensor) -> float:
    """Scaled first: at a confident sample the squares of the entries underflow."""
    peak = vector.abs().max()
    return float(peak) * float((vector / peak).norm()) if peak > 1e-35 else 0.0


def _tridiagonal(diagonal: list[float], beside: list[float]) -> Tensor:
    below = torch.tensor(beside, dtype=torch.float64).diag(-1)
    return torch.tensor(diagonal, dtype=torch.float64).diag() + below + below.T
