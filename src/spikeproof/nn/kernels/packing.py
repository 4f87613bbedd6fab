"""How a layer's products are taken: in which types, and whether its rearranged weights are kept."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

KeptWeights = dict[Hashable, tuple[Tensor, Tensor]]


class Products(NamedTuple):
    """The factors' type in each pass. Sums are always taken in float32."""

    forward: torch.dtype = torch.float32
    backward: torch.dtype = torch.float32
    kept: KeptWeights | None = None  # Only for weights that do not change.

    def packed(self, pack: Callable[..., Tensor], weight: Tensor, *settings: Hashable) -> Tensor:
        """`pack(weight, *settings)`, which is computed once if weights are kept."""
        weight = weight.detach()
        if self.kept is None:
            return pack(weight, *settings)
        key = pack, weight.data_ptr(), weight.shape, weight.stride(), settings
        if key not in self.kept:
            # Holding the weight keeps its address from passing to another.
            self.kept[key] = weight, pack(weight, *settings)
        return self.kept[key][1]
