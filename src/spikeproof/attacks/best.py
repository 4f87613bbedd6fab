"""The most damaging input that an attack has tried so far, for each sample."""

import torch
from torch import Tensor

from spikeproof.attacks.losses import margin
from spikeproof.attacks.target import Target


class Best:
    """Ranks inputs by their margin, which compares across losses and target classes. Later ones win ties."""

    def __init__(self, target: Target, x: Tensor, y: Tensor) -> None:
        self.x = x.clone()
        self.margin = torch.full(y.shape, -torch.inf, device=x.device)
        self.fooled = torch.zeros_like(y, dtype=torch.bool)
        self._target, self._y = target, y

    def offer(self, rows: Tensor, x_adv: Tensor, logits: Tensor) -> Tensor:
        """Keep what is better. [n]: whether the attack may stop on each of `rows`."""
        y = self._y[rows]
        value, fooled = margin(logits, y), self._target.fooled(logits, y)
        better = (fooled | (value >= self.margin[rows])).nonzero()[:, 0]
        self.x[rows[better]], self.margin[rows[better]] = x_adv[better], value[better]
        self.fooled[rows] |= fooled
        return fooled

    def offer_many(self, rows: Tensor, x_adv: Tensor, logits: Tensor) -> None:
        """`offer`, where a sample may come several times. One that has fallen keeps its input."""
        y = self._y[rows]
        ranking = margin(logits, y).masked_fill(self._target.fooled(logits, y), torch.inf)
        first = (leads(rows, ranking, len(self.x)) & ~self.fooled[rows]).nonzero()[:, 0]
        self.offer(rows[first], x_adv[first], logits[first])

    def query(self, rows: Tensor, x_adv: Tensor) -> Tensor:
        """`offer`, at the cost of one forward pass."""
        return self.offer(rows, x_adv, self._target.logits(x_adv, rows))

    def standing(self) -> Tensor:
        """The rows that are not fooled yet."""
        return (~self.fooled).nonzero()[:, 0]


def leads(rows: Tensor, values: Tensor, samples: int) -> Tensor:
    """[n]: for each sample, the one of its `rows` with the highest value. Of equals, it is the first."""
    values = values.nan_to_num(-torch.inf, torch.inf, -torch.inf)
    order = -torch.arange(len(rows), device=rows.device, dtype=torch.float32)
    order.masked_fill_(values < highest(rows, values, samples), -torch.inf)
    return order == highest(rows, order, samples)


def highest(rows: Tensor, values: Tensor, samples: int) -> Tensor:
    """[n]: the highest of `values` among the `rows` of the same sample."""
    return values.new_full((samples,), -torch.inf).scatter_reduce_(0, rows, values, "amax")[rows]
