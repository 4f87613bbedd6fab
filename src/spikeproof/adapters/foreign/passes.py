"""The ways of running a user's model. Whatever one of them changes lasts for that one call."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.backward.resets import switched_off
from spikeproof.adapters.foreign.backward.surrogates import Rewiring
from spikeproof.adapters.foreign.calling.driver import Driver
from spikeproof.adapters.foreign.detection.activations import Survey
from spikeproof.adapters.foreign.detection.flats import Guesses
from spikeproof.adapters.foreign.detection.named import Binding, diverting
from spikeproof.adapters.foreign.libraries import exposed, summing_pools
from spikeproof.adapters.foreign.state import FreshState


class Passes:
    def __init__(self, driver: Driver, state: FreshState) -> None:
        self.model, self.driver, self.state = driver.model, driver, state
        self.exposed_neurons: list[nn.Module] = []
        self.named_steps: dict[str, list[Binding]] = {}
        self._staircases: Guesses = {}

    def untouched(self, x: Tensor) -> Tensor:
        """The outputs of the model as deployed."""
        with self.state.one_pass():
            return self.driver.outputs(x)

    def rewired(self, x: Tensor, rewiring: Rewiring) -> Tensor:
        """The same values, with another backward pass."""
        with self._opened(), switched_off(self.model) if rewiring.resets else nullcontext():
            return rewiring.forward(partial(self.driver.outputs, x))

    def surveyed(self, x: Tensor) -> Survey:
        with self._opened():
            survey = Survey(self.model, x)
            survey.observe(partial(self.driver.outputs, x), self._staircases)
        return survey

    @contextmanager
    def _opened(self) -> Iterator[None]:
        with (
            self.state.one_pass(),
            exposed(self.exposed_neurons),
            summing_pools(self.model),
            diverting(self.named_steps),
            _eager(),
        ):
            yield


def _eager() -> AbstractContextManager:
    """Compiled code hides its operations. If the compiler has not been imported, there is none."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
