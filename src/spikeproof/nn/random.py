"""Layers that draw random numbers from a seeded stream of their own."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.nn.modes import modules_of


class RandomLayer(nn.Module):
    """Base of every layer that stays random at inference.

    The stream is a seed and a count of draws. Both are in the state dict, so draws resume exactly.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed, self.draws, self.held = seed, 0, False
        # Ranks share one state dict but must not share their noise.
        self.rank = 0
        # Outside the state dict, so that whoever has the weights cannot tell a deployed model's draws.
        self.salt = 0

    def next_generator(self, device: torch.device) -> torch.Generator:
        """The generator for one call of the layer. While the draw is held, it is always the same."""
        generator = seeds.generator(self.seed ^ self.salt, self.rank, self.draws, device=device)
        self.draws += not self.held
        return generator

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """One standard normal draw, made on the device of `like` and in its dtype."""
        generator = self.next_generator(like.device)
        return torch.randn(tuple(shape), generator=generator, device=like.device).to(like.dtype)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.seed, self.draws])

    def set_extra_state(self, state: Tensor) -> None:
        self.seed, self.draws = state.tolist()


def random_layers(model: nn.Module) -> list[RandomLayer]:
    return modules_of(model, RandomLayer)


def reseed(model: nn.Module, seed: int) -> None:
    """Start a separate stream in each random layer."""
    for position, layer in enumerate(random_layers(model)):
        layer.seed, layer.draws, layer.salt = seeds.derive(seed, "layer", position), 0, 0


@contextmanager
def seeded_draws(model: nn.Module, seed: int, *, hold: bool = False) -> Iterator[None]:
    """Draw from `seed` within the block, then go back to the model's own streams.

    With `hold`, every call repeats one draw: row i of a batch of the same size gets the same noise.
    """
    saved = [(layer, layer.seed, layer.draws, layer.held, layer.salt) for layer in random_layers(model)]
    reseed(model, seed)
    for layer, *_ in saved:
        layer.held = hold
    try:
        yield
    finally:
        for layer, *state in saved:
            layer.seed, layer.draws, layer.held, layer.salt = state  # type: ignore[assignment]


@contextmanager
def fixed_draws(model: nn.Module, seed: int, *purpose: str, device: torch.device) -> Iterator[None]:
    """Take every random number from `seed`: those of our layers, of PyTorch, of NumPy and of Python.

    Afterwards the caller's generators are as they were.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded_draws(model, seed), seeds.global_seed(seed, *purpose, device=device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
