"""Activation checkpointing for layers that have running statistics or draw random numbers."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from spikeproof.nn.modes import keeping_buffers, unobserved
from spikeproof.nn.random import random_layers


def recomputed(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`, keeping none of its activations: the backward pass runs the layer again.

    A later run repeats the first one's draws, and leaves statistics and streams where they were.
    """
    # A hook may be gone by the backward pass, and the layer would then run other kernels than it did.
    if not all(map(unobserved, layer.modules())):
        return layer(x)
    randoms, first_draws = random_layers(layer), None

    def rewind(draws: list[int]) -> None:
        for random, count in zip(randoms, draws, strict=True):
            random.draws = count

    def run(x: Tensor) -> Tensor:
        nonlocal first_draws
        draws = [random.draws for random in randoms]
        if first_draws is None:
            first_draws = draws
            return layer(x)
        rewind(first_draws)
        try:
            with keeping_buffers(layer):
                return layer(x)
        finally:
            rewind(draws)

    return checkpoint(run, x, use_reentrant=False)
