"""Recognizing `(hard - soft).detach() + soft` in any spelling: a sum that gives a step's values back."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from spikeproof.adapters.foreign.intercept import Key

SUMS = {"add", "radd", "sub", "rsub", "subtract"}
COPIES = {"detach", "data", "clone", "to", "float", "type_as"}
MOST_SUMS = 2


@dataclass(frozen=True)
class _Trail:
    activation: int
    compared: Tensor  # What the comparison gave.
    hard: Tensor  # The same after casts and scaling.
    sums: int = 0


class Idioms:
    def __init__(self) -> None:
        self._trails: dict[int, _Trail] = {}
        self._matches: list[tuple[int, Key]] = []
        self._refuted: set[Hashable] = set()
        self._scales: dict[Hashable, float] = {}

    def start(self, compared: Tensor, activation: int) -> None:
        values = compared.detach().clone()
        self._trails[id(compared)] = _Trail(activation, values, values)

    def follow(
        self, name: str, operands: list[Tensor], result: Tensor, analog: bool, key: Key | None
    ) -> int | None:
        """The number of the binary activation whose values `result` has regained, if any.

        analog: whether an operand is. key: that of the operation, if it is a sum.
        """
        trails = [self._trails[id(operand)] for operand in operands if id(operand) in self._trails]
        self._trails.pop(id(result), None)
        trail = max(trails, key=lambda trail: (trail.activation, trail.sums), default=None)
        if trail is None or trail.hard.shape != result.shape:
            return None
        if not (analog or trail.sums):
            self._trails[id(result)] = replace(trail, hard=result.detach().clone())
        elif name in COPIES:
            self._trails[id(result)] = trail
        elif key and analog and trail.sums < MOST_SUMS:
            self._trails[id(result)] = replace(trail, sums=trail.sums + 1)
            if torch.allclose(result.float(), trail.hard.float(), atol=_rounding(result)):
                self._matches.append((trail.activation, key))
                self._measure(trail, key[0])
                return trail.activation
            self._refuted.add(key[0])
        return None

    def ends(self) -> dict[int, tuple[Key, float]]:
        """For each activation the sum that completes it, and by how much it has been scaled on the way.

        A sum must give the values back at every step: once may be chance.
        """
        sound = [(activation, key) for activation, key in self._matches if key[0] not in self._refuted]
        return {activation: (key, self._scales.get(key[0], 1.0)) for activation, key in sound}

    def _measure(self, trail: _Trail, site: Hashable) -> None:
        compared, hard = trail.compared.flatten().float(), trail.hard.flatten().float()
        low, high = compared.argmin(), compared.argmax()
        if low != high:
            self._scales[site] = float((hard[high] - hard[low]) / (compared[high] - compared[low]))


def _rounding(result: Tensor) -> float:
    return max(1e-3, 8 * torch.finfo(result.dtype).eps) if result.is_floating_point() else 0.0
