"""Weight averaging (Izmailov et al., 2018), as an exponential moving average that ends up as the model."""

from collections.abc import Iterator
from itertools import chain
from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense, Descend, Step


class WeightAveraging(Defense):
    """Batch norm's running statistics are averaged with the weights."""

    horizon: float = Field(0.1, gt=0, le=1)
    """The average's time constant, as a fraction of the run."""
    start: float | None = Field(None, ge=0, lt=1)
    """The share of the starting weights in the result (Wortsman et al., 2022). With `init`, it undoes some of the
    run's overfitting.
    """

    replayable_steps: ClassVar[bool] = True
    conflicts: ClassVar[dict[str, str]] = {"stod": "an average of orthogonal kernels is not orthogonal"}

    def update(self, step: Step, descend: Descend) -> None:
        if self.start and not step.progress:
            for name, tensor in _averaged(step.model):
                step.memory.setdefault(f"ema.start/{name}", tensor.detach().clone())
        descend(step)

    def after_update(self, step: Step) -> None:
        rate = max(1 / (self.horizon * step.count), 1 / (step.progress * step.count + 1))
        for name, tensor in _averaged(step.model):
            if (key := f"ema/{name}") not in step.memory:
                step.memory[key] = tensor.detach().clone()
            step.memory[key].lerp_(tensor, min(rate, 1.0))
            if round(step.progress * step.count) == step.count - 1:
                tensor.copy_(step.memory[key])
                if self.start:
                    tensor.lerp_(step.memory[f"ema.start/{name}"], self.start)


def _averaged(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    named = chain(model.named_parameters(), model.named_buffers())
    return ((name, tensor) for name, tensor in named if tensor.is_floating_point())
