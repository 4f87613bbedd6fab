"""Calling a user's model as it expects to be called, and turning what it returns into logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.calling.inputs import laid_out, model_input
from spikeproof.adapters.foreign.calling.outputs import Readout, pick_output
from spikeproof.adapters.foreign.calling.stepping import StepLoop
from spikeproof.adapters.state import FreshState
from spikeproof.records.flags import Driving


@dataclass
class Driver:
    """x is [N, ...] in the units of the data. `fitting.fit_driver` works out the fields after `taken`."""

    model: nn.Module
    options: Driving
    taken: str | None = None  # The model's order of a sample's axes, where they are named.
    fixed_batch: int | None = None  # The only batch size that the model takes.
    smallest_batch: int = 1  # A model that squeezes its tensors cannot take one sample alone.
    readout: Readout = field(default_factory=Readout)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.loop = StepLoop(self.model, self.options.output) if self.options.loop == "audit" else None
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in self.model.modules())

    def outputs(self, x: Tensor) -> Tensor:
        """What the model gives, with its time axis. Copies of the samples fill a batch that is too small."""
        size = self.filled_size(len(x))
        return self.call(self.model_input(x if size == len(x) else x[torch.arange(size) % len(x)]))

    def model_input(self, x: Tensor) -> Tensor:
        return model_input(x, self.options, self.taken)

    def call(self, x: Tensor) -> Tensor:
        """The same for an x that has been through `model_input`."""
        with _without_cudnn(self._recurrent and x.requires_grad):
            if self.loop:
                return self.loop([_own_copy(step) for step in x])
            x = laid_out(x, self.options.layout) if self.options.layout else x
            return pick_output(self.model(_own_copy(x)), self.options.output)

    def filled_size(self, samples: int) -> int:
        return self.fixed_batch or max(samples, self.smallest_batch)

    def logits(self, x: Tensor, outputs: Callable[[Tensor], Tensor]) -> Tensor:
        """[N, K] for any N. `outputs` stands for `self.outputs`, from a fresh state."""
        if self.fixed_batch and len(x) > self.fixed_batch:
            return torch.cat([self.logits(part, outputs) for part in x.split(self.fixed_batch)])
        logits = self.readout.logits(outputs(x))
        return logits[: len(x)] if self.filled_size(len(x)) > len(x) else logits


class DrivenModel(nn.Module):
    """A user's model as a plain module: [N, ...] in the standard order of axes to logits, with no state between calls.

    The audit scores this very module and proves things of it. Its gradient is the model's own.
    """

    def __init__(self, driver: Driver, state: FreshState) -> None:
        super().__init__()
        self.model, self.driver, self.state = driver.model, driver, state
        self.training = driver.model.training

    def forward(self, x: Tensor) -> Tensor:
        return self.driver.logits(x, self._outputs)

    def _outputs(self, x: Tensor) -> Tensor:
        with self.state.one_pass():
            return self.driver.outputs(x)


def _own_copy(x: Tensor) -> Tensor:
    # Models write to their input (`x -= mean`) and call `view` on it.
    return x.clone(memory_format=torch.contiguous_format)


@contextmanager
def _without_cudnn(wanted: bool) -> Iterator[None]:
    """cuDNN has no backward pass for an RNN in eval mode. PyTorch's own kernels have one."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not wanted
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
