"""The seam between the audit and a model, whatever it was built with."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.adapters.comparing import checked_logits
from spikeproof.exchange.neurons import Neurons
from spikeproof.nn.backend import kernel_name
from spikeproof.nn.gradients import GradientRun, swap_gradient
from spikeproof.nn.modes import evaluating, frozen
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import seeded_draws
from spikeproof.records.audit import SpikingLayers

OwnNeurons = LIF | Neurons


class Adapter:
    """Drives a stateless module whose spikes, if it has any, are spikeproof's. Subclasses drive others.

    The audit enters `prepared` once, and calls everything else inside it.
    """

    own = True  # Whether the model consists of spikeproof's and PyTorch's layers alone.

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.device = torch.device("cpu")
        self.notes: list[str] = []  # Remarks for the report.
        self.carried: list[str] = []  # State that `forward` puts back, and that nothing in the model resets.
        self.fixed_batch: int | None = None  # The only batch size that the model takes, if it has one.

    @contextmanager
    def prepared(self, x: Tensor, batch_size: int = 64, classes: int | None = None) -> Iterator[None]:
        """Eval mode without weight gradients; afterwards the model is as it was.

        x holds a few clean inputs, `batch_size` is the user's, and `classes` is the data's number of them.
        """
        self.device = x.device
        with evaluating(self.model), frozen(self.model), self.draw(0):
            yield

    def count_outputs(self, x: Tensor, batch_size: int) -> int:
        """The number of classes that the model tells apart. Unlike the methods below, it prepares the model."""
        with self.prepared(x, batch_size):
            return checked_logits(self.forward(x), len(x)).shape[1]

    def forward(self, x: Tensor) -> Tensor:
        """[N, ...] -> [N, K] from a fresh state: the values of the model as deployed, in every context."""
        return self.model(x)

    def swapped(self, run: GradientRun) -> AbstractContextManager[object]:
        """Spikes take their backward pass from `run`. The caller calls `run.begin_pass` before `forward`."""
        return swap_gradient(self.model, run)

    def straight_through(self) -> AbstractContextManager[object]:
        """Gradients pass rounding, sampling and other flat steps. Entered around one `forward`."""
        return nullcontext()

    def may_detach_resets(self) -> bool:
        """Whether some neuron's gradient may pass through its reset."""
        return bool(self._attached())

    @contextmanager
    def detached_resets(self) -> Iterator[None]:
        """Cut that path, which changes no value. Under a sharp surrogate it can swamp the others."""
        neurons = self._attached()
        for neuron in neurons:
            neuron.detach_reset = True
        try:
            yield
        finally:
            for neuron in neurons:
                neuron.detach_reset = False

    def _attached(self) -> list[OwnNeurons]:
        return [
            module
            for module in self.model.modules()
            if isinstance(module, OwnNeurons) and not module.detach_reset
        ]

    def spiking_layers(self) -> SpikingLayers:
        found = sum(isinstance(module, OwnNeurons) for module in self.model.modules())
        return SpikingLayers(found=found, swapped=found)

    def kernel(self) -> str:
        return kernel_name(self.model, self.device)

    @contextmanager
    def draw(self, seed: int) -> Iterator[None]:
        """Take every random number from `seed`, and leave the caller's generators as they were."""
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            with seeded_draws(self.model, seed), seeds.global_seed(seed, device=self.device):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
