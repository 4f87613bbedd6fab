"""Our own step, measured against itself: how it scales, and what each choice is worth."""

import copy

from benchmarks.speed import networks
from benchmarks.speed.steps import interleaved, peak_memory, training_step
from spikeproof.nn.backend import reference_kernels

SIZES = [(4, 64), (10, 64), (20, 64), (40, 64), (4, 640)]


def scaling(network: str, rounds: int, device: str) -> dict:
    """Keys are "T×samples"."""
    steps = {
        f"{length}×{samples}": training_step(
            networks.ours(network, length, device), *networks.batch(samples, device)
        )
        for length, samples in SIZES
    }
    peaks = {size: peak_memory(step, device) for size, step in steps.items()}
    return {"ms": interleaved(steps, rounds, device), "mib": peaks}


def levers(network: str, rounds: int, device: str) -> dict:
    model, (x, y) = networks.ours(network, device=device), networks.batch(device=device)
    direct, unfused, repeated = (copy.deepcopy(model) for _ in range(3))
    for block in networks.blocks(direct):
        block.conv.register_forward_hook(lambda *_: None)
    for block in networks.blocks(unfused):
        block.norm.register_forward_hook(lambda *_: None)
    repeated.layers.encoder.register_forward_hook(lambda _, __, sequence: sequence.contiguous())
    steps = {
        "as shipped": training_step(model, x, y),
        "direct convolutions": training_step(direct, x, y),
        "direct convolutions, neuron in plain PyTorch": reference_kernels()(training_step(model, x, y)),
        "batch norm and pooling not fused": training_step(unfused, x, y),
        "first layer computed T times": training_step(repeated, x, y),
    }
    return {"ms": interleaved(steps, rounds, device)}
