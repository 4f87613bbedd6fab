"""The ways of running a user's model. Whatever one of them changes lasts for that one call."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.backends import exposed, summing_pools
from spikeproof.adapters.foreign.backward.surrogates import Rewiring
from spikeproof.adapters.foreign.calling.driver import Driver
from spikeproof.adapters.foreign.detection.flats import Guesses
from spikeproof.adapters.foreign.detection.named import Binding, diverting
from spikeproof.adapters.foreign.detection.survey import Survey, survey
from spikeproof.adapters.state import FreshState
from spikeproof.nn.modes import detached_resets


@dataclass(frozen=True)
class Passes:
    driver: Driver
    state: FreshState
    exposed_neurons: list[nn.Module] = field(default_factory=list)  # They are made to spike in plain Python.
    named_steps: dict[str, list[Binding]] = field(default_factory=dict)

    def untouched(self, x: Tensor) -> Tensor:
        """The outputs of the model as deployed."""
        with self.state.one_pass():
            return self.driver.outputs(x)

    def rewired(self, x: Tensor, rewiring: Rewiring, encoded: bool = False) -> Tensor:
        """The same values, with another backward pass. An `encoded` x has been through `model_input`."""
        with self._opened(), detached_resets(self.driver.model) if rewiring.resets else nullcontext():
            return rewiring.forward(self.driver.call if encoded else self.driver.outputs, x)

    def surveyed(self, x: Tensor, guesses: Guesses) -> Survey:
        with self._opened():
            return survey(self.driver.model, x, self.driver.outputs, guesses)

    @contextmanager
    def _opened(self) -> Iterator[None]:
        with self.state.one_pass(), opened(self.driver.model, self.exposed_neurons, self.named_steps):
            yield


@contextmanager
def opened(
    model: nn.Module, neurons: list[nn.Module], named_steps: dict[str, list[Binding]]
) -> Iterator[None]:
    """The model computes what it did, but in operations that can be watched."""
    # Compiled code hides its operations. If the compiler has not been imported, there is none.
    compiled = "torch._dynamo" in sys.modules
    with (
        exposed(neurons),
        summing_pools(model),
        diverting(named_steps),
        torch.compiler.set_stance("force_eager") if compiled else nullcontext(),
    ):
        yield
