"""The test samples that every measurement of a diagnosis shares."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from spikeproof import seeds
from spikeproof.data.dataset import Split
from spikeproof.data.sampling import balanced_indices


@dataclass(frozen=True)
class Subset:
    split: Split
    indices: Tensor
    batch_size: int
    device: torch.device

    @classmethod
    def choose(cls, split: Split, count: int, seed: int, batch_size: int, device: torch.device) -> "Subset":
        """Class-balanced, and shuffled: in a test set sorted by class, a batch would hold only one."""
        chosen = balanced_indices(split.labels, count, seed)
        order = torch.randperm(len(chosen), generator=seeds.generator(seed, "diagnosis"))
        return cls(split, chosen[order], min(batch_size, len(chosen)), device)

    def __len__(self) -> int:
        return len(self.indices)

    def first(self, count: int) -> tuple[Tensor, Tensor]:
        return self._take(self.indices[:count])

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self._take, self.indices.split(self.batch_size))

    def whole_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Without a short last batch, for measures that depend on the batch's size."""
        return (batch for batch in self.batches() if len(batch[1]) == self.batch_size)

    def _take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return self.split.take(indices).to(self.device), self.split.labels[indices].to(self.device)
