"""The seam between the audit and a model, whatever it was built with."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from spikeproof.adapters.comparing import checked_logits
from spikeproof.adapters.squashing import Unsquash
from spikeproof.attacks.threat import Threat
from spikeproof.errors import InputError
from spikeproof.graph.bounds.proof import Proof, prove
from spikeproof.graph.run import Neurons
from spikeproof.nn.backend import kernel_name
from spikeproof.nn.faster import FasterForms
from spikeproof.nn.gradients import GradientRun, SpikeGradient, swapped_layers
from spikeproof.nn.modes import detached_resets, evaluating, frozen, modules_of
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import fixed_draws
from spikeproof.records.audit import SpikingLayers


class Adapter:
    """Drives a model of spikeproof's own, which has no state. `ForeignAdapter` drives any other.

    The audit enters `prepared` once, and calls everything else inside it.
    """

    foreign = False
    built_in = True  # One with a hook on it is still built in, and is driven as a foreign one.
    reorders = False  # One input has many executions, one for each order of its events.

    def __init__(self, model: nn.Module) -> None:
        tensors = chain(model.parameters(), model.buffers(), [torch.zeros(0)])
        first = next(tensor for tensor in tensors if tensor.is_floating_point())
        self.model, self.device, self.dtype = model, first.device, first.dtype
        self.called = model  # The module that `deployed` calls, and so the one that a proof must be about.
        self.unsquash: Unsquash | None = None
        self.notes: list[str] = []  # Remarks for the report.
        self.carried: list[str] = []  # State that each call puts back, and that nothing in the model resets.
        self.fixed_batch: int | None = None  # The only batch size that the model takes, if it has one.

    @contextmanager
    def prepared(self, x: Tensor, batch_size: int = 64, classes: int | None = None) -> Iterator[None]:
        """Eval mode without weight gradients. Afterwards the model is as it was.

        x holds a few clean inputs, `batch_size` is the user's, and `classes` is the data's number of them.
        """
        self.device = x.device
        with evaluating(self.model), frozen(self.model), self.draw(0):
            yield

    @contextmanager
    def resumed(self, seed: int) -> Iterator[None]:
        """As `prepared`, for a model that has been prepared before, and whose weights may have changed since."""
        with evaluating(self.model), frozen(self.model), self.draw(seed), self.runnable():
            yield

    def hurried(self) -> AbstractContextManager[object]:
        """Passes may round otherwise, and their gradients be coarser. That serves training, and scores nothing."""
        return FasterForms(coarse=True).allowed()

    def runnable(self) -> AbstractContextManager[object]:
        """Neurons whose own backend cannot run here take another."""
        return nullcontext()

    def first_logits(self, x: Tensor, batch_size: int, classes: int | None) -> Tensor:
        """The logits of a model that has not been prepared, with no more work than they take."""
        with self.prepared(x, batch_size, classes):
            return self.logits(x)

    def repaired(self, unsquash: Unsquash | None) -> Self:
        """An adapter for the same prepared model, whose `forward` goes through `unsquash`."""
        adapter = copy(self)
        adapter.unsquash = unsquash
        return adapter

    def with_copies(self, x: Tensor) -> Self:
        """An adapter whose `forward` may run a faster copy of the model, checked on the clean inputs x."""
        return self

    def without_copies(self) -> Self:
        return self

    def deployed(self, x: Tensor) -> Tensor:
        """[N, ...] -> [N, K] from a fresh state. These values are scored, and no context changes them."""
        return self.called(x.to(self.dtype, copy=True))

    def attacked(self, x: Tensor, y: Tensor) -> Tensor:
        """`deployed`, where whatever else the attacker controls is set against the labels y."""
        return self.deployed(x)

    def prove(self, x: Tensor, y: Tensor, threat: Threat, give_up: bool = False) -> Proof:
        return prove(self.called, x, y, threat, give_up=give_up)

    def forward(self, x: Tensor) -> Tensor:
        """The values that attacks work on, which may lie before a final softmax."""
        return self.unsquash(self.deployed, x) if self.unsquash else self.deployed(x)

    @torch.no_grad()
    def logits(self, x: Tensor, seed: int = 0) -> Tensor:
        """`deployed` on clean inputs under one draw, with a message for anything that is not logits."""
        with self.draw(seed):
            return checked_logits(self.deployed, x, "It must take every batch size up to --batch-size.")

    def draw(self, seed: int) -> AbstractContextManager[None]:
        """Take every random number from `seed`."""
        return fixed_draws(self.model, seed, device=self.device)

    def swapped(self, run: GradientRun) -> AbstractContextManager[object]:
        """Spikes take their backward pass from `run`. The caller calls `run.begin_pass` before `forward`."""
        return swapped_layers(self.model, run)

    def refusal_of(self, gradient: SpikeGradient | None) -> str | None:
        """Why the model's spikes cannot take this gradient, if they cannot."""
        try:
            with self.swapped(GradientRun(gradient)) if gradient else nullcontext():
                return None
        except InputError as refusal:
            return str(refusal)

    def straight_through(self) -> AbstractContextManager[object]:
        """Gradients pass rounding, sampling and other flat steps. Entered around one `forward`."""
        return nullcontext()

    def may_detach_resets(self) -> bool:
        """Whether some neuron's gradient may pass through its reset."""
        return any(not neuron.detach_reset for neuron in self._neurons())

    def detached_resets(self) -> AbstractContextManager[None]:
        """Cut that path, which changes no value. Under a sharp surrogate it can swamp the others."""
        return detached_resets(self.model)

    def spiking_layers(self) -> SpikingLayers:
        found = len(self._neurons())
        return SpikingLayers(found=found, swapped=found)

    def kernel(self) -> str:
        return kernel_name(self.model, self.device)

    def _neurons(self) -> list[LIF | Neurons]:
        return modules_of(self.model, LIF | Neurons)
