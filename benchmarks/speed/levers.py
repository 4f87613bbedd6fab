"""Our own step, measured against itself: how it scales, where its time goes, and what each choice is worth."""

import copy
import warnings
from functools import partial

import torch
from torch import Tensor, nn

import spikeproof
from benchmarks.speed import networks
from benchmarks.speed.steps import Step, attack_step, interleaved, peak_memory, training_step
from spikeproof.attacks.threat import Threat
from spikeproof.bounds.training import training_margins
from spikeproof.models.conversion import CONVERSION_NEURON
from spikeproof.models.graph import walk
from spikeproof.nn.backend import reference_kernels
from spikeproof.nn.gradients import GradientRun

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


def profile(network: str, rounds: int, device: str) -> dict:
    """Each kind of operator's percentage of the processor's time."""
    x, y = networks.batch(device=device)
    return {
        "training": _shares(training_step(networks.ours(network, device=device), x, y), rounds),
        "attack": _shares(
            attack_step(networks.ours(network, device=device), GradientRun("assg"), x, y), rounds
        ),
    }


def _shares(step: Step, rounds: int) -> dict[str, float]:
    step()
    with torch.autograd.profiler.profile() as profiler:
        for _ in range(rounds):
            step()
    events, total = profiler.key_averages(), profiler.self_cpu_time_total
    marks = {"convolutions": "conv", "fused kernels": "spikeproof::", "copies": "aten::copy_"}
    spent = {
        kind: sum(e.self_cpu_time_total for e in events if mark in e.key) for kind, mark in marks.items()
    }
    spent["optimizer"] = sum(e.cpu_time_total for e in events if e.key.startswith("Optimizer.step"))
    spent["other"] = total - sum(spent.values())
    return {kind: round(100 * time / total, 1) for kind, time in spent.items()}


def levers(network: str, rounds: int, device: str) -> dict:
    model, (x, y) = networks.ours(network, device=device), networks.batch(device=device)
    unfused, repeated, relaid = (copy.deepcopy(model) for _ in range(3))
    for block in networks.blocks(unfused):
        block.norm.register_forward_hook(lambda *_: None)
    repeated.layers.encoder.register_forward_hook(lambda _, __, sequence: sequence.contiguous())
    steps = {
        "as shipped": training_step(model, x, y),
        "neuron in plain PyTorch": reference_kernels()(training_step(model, x, y)),
        "batch norm and pooling not fused": training_step(unfused, x, y),
        "first layer computed T times": training_step(repeated, x, y),
        "fused SGD": training_step(model, x, y, fused=True),
        "weights stored channels-last": training_step(relaid.to(memory_format=torch.channels_last), x, y),
        "bfloat16": training_step(model, x, y, bfloat16=True),
    }
    return {"ms": interleaved(steps, rounds, device)}


def bounds(network: str, rounds: int, device: str) -> dict:
    """A step of the defense `ibp` beside a plain one, with the neuron that it trains."""
    x, y = networks.batch(device=device)
    model = spikeproof.build(network, shape=x.shape[1:], classes=10, neuron=CONVERSION_NEURON).to(device)
    graph, optimizer = walk(model, x), torch.optim.SGD(model.parameters(), 0.0, 0.9, foreach=True)

    def bounded(rates: bool) -> None:
        margins = training_margins(graph.current(), x, y, Threat("linf", 8 / 255), rates).lowest
        nn.functional.cross_entropy(-margins, y).backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = {
        "plain": training_step(model, x, y),
        "ibp": partial(bounded, False),
        "ibp on rates": partial(bounded, True),
        "ibp in plain PyTorch": reference_kernels()(partial(bounded, False)),
    }
    return {"ms": interleaved(steps, rounds, device)}


@torch.no_grad()
def silence(network: str, rounds: int, device: str) -> dict:
    """Skipping silent inputs in the third convolution's forward pass: as they are, and thinned to 5%."""
    model, seen = networks.ours(network, device=device), []
    conv = networks.blocks(model)[2].conv
    with conv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(networks.batch(device=device)[0])
    (spikes,) = seen
    active = (spikes != 0).float().mean().item()
    chance = torch.rand(spikes.shape, generator=torch.Generator().manual_seed(0)).to(device)
    steps = {
        "dense": lambda: conv(spikes),
        "sparse": _sparse_product(conv, spikes),
        "sparse at 5%": _sparse_product(conv, spikes * (chance < 0.05 / active)),
    }
    return {"active": round(active, 3), "ms": interleaved(steps, rounds, device)}


def _sparse_product(conv: nn.Conv2d, spikes: Tensor) -> Step:
    """The convolution as a sparse product. Finding the active inputs is left out, which flatters it."""
    with warnings.catch_warnings(action="ignore"):
        patches = nn.functional.unfold(spikes, 3, padding=1).mT.flatten(0, 1).to_sparse_csr()
    weights = conv.weight.flatten(1).T.contiguous()
    torch.testing.assert_close(
        patches @ weights, conv(spikes).movedim(1, -1).flatten(0, 2), rtol=0, atol=1e-4
    )
    return lambda: patches @ weights
