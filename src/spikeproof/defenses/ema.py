"""Weight averaging (Izmailov et al., 2018), as an exponential moving average that ends up as the model."""

from itertools import chain
from typing import ClassVar

from pydantic import Field

from spikeproof.defenses.base import Defense, Step


class WeightAveraging(Defense):
    """Batch norm's running statistics are averaged with the weights."""

    horizon: float = Field(0.1, gt=0, le=1)
    """The average's time constant, as a fraction of the run."""

    replayable_steps: ClassVar[bool] = True
    conflicts: ClassVar[dict[str, str]] = {"stod": "an average of orthogonal kernels is not orthogonal"}

    def after_update(self, step: Step) -> None:
        rate = max(1 / (self.horizon * step.count), 1 / (step.progress * step.count + 1))
        for name, tensor in chain(step.model.named_parameters(), step.model.named_buffers()):
            if tensor.is_floating_point():
                if (key := f"ema/{name}") not in step.memory:
                    step.memory[key] = tensor.detach().clone()
                step.memory[key].lerp_(tensor, min(rate, 1.0))
                if round(step.progress * step.count) == step.count - 1:
                    tensor.copy_(step.memory[key])
