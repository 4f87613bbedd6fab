"""The comparisons with other libraries. Each function measures one network and gives its record."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed import networks
from benchmarks.speed.networks import PEERS, SpikingJelly
from benchmarks.speed.steps import (
    attack_step,
    input_gradient,
    interleaved,
    peak_memory,
    require_close,
    training_step,
)
from spikeproof.nn.gradients import GradientRun


def training(network: str, rounds: int, device: str) -> dict:
    model, (x, y) = networks.ours(network, device=device), networks.batch(device=device)
    found = {name: gaps(name, model, x, y) for name in PEERS}
    peers = {name: peer(model) for name, peer in PEERS.items()}
    peers["spikingjelly-compiled"] = SpikingJelly(model).compiled()
    losses = [F.cross_entropy(m(x), y).view(1, 1) for m in (peers["spikingjelly-compiled"], model)]
    found["spikingjelly-compiled"] = {"loss": require_close("The compiled losses", *losses, 2e-2)}
    del losses
    steps = {name: training_step(m, x, y) for name, m in {"spikeproof": model, **peers}.items()}
    return {"ms": interleaved({**steps, "floor": networks.floor(model, x)}, rounds, device), "gaps": found}


def gaps(name: str, model: nn.Module, x: Tensor, y: Tensor) -> dict[str, float]:
    """How far a peer is from ours: in float32 at inference, and in float64 in training.

    In training, batch norm carries one spike that float32 rounds the other way into every other sample.
    """
    with torch.no_grad():
        logits = [m.eval()(x[:16]) for m in (PEERS[name](model), copy.deepcopy(model))]
    exact = copy.deepcopy(model).double()
    gradients = [
        torch.autograd.grad(F.cross_entropy(m(x[:2].double()), y[:2]), next(m.parameters()))[0]
        for m in (PEERS[name](exact), exact)
    ]
    return {
        "logits": require_close(f"The logits of {name} and ours", *logits, 1e-4),
        "gradient": require_close(f"The weight gradients of {name} and ours", *gradients, 1e-4),
    }


def attack(network: str, rounds: int, device: str) -> dict:
    model, (x, y) = networks.ours(network, device=device).eval(), networks.batch(device=device)
    run, peer_run = GradientRun("assg"), GradientRun("assg")
    peer = SpikingJelly(model).under(peer_run).eval()
    gap = attack_gap(model, run, peer, peer_run, x, y)
    steps = {
        "spikeproof": attack_step(model, run, x, y),
        "spikingjelly": attack_step(peer, peer_run, x, y),
        "floor": networks.floor(model, x, attack=True),
    }
    return {"ms": interleaved(steps, rounds, device), "gaps": {"spikingjelly": {"gradient": gap}}}


def attack_gap(
    model: nn.Module, run: GradientRun, peer: nn.Module, peer_run: GradientRun, x: Tensor, y: Tensor
) -> float:
    sides = ((peer.eval(), peer_run), (model.eval(), run))
    return require_close("The input gradients", *(input_gradient(*s, x[:16], y[:16]) for s in sides), 1e-3)


def memory(network: str, rounds: int, device: str) -> dict:
    record, (x, y) = {}, networks.batch(device=device)
    for steps in (4, 12):
        model = networks.ours(network, steps, device)
        sides = {"spikeproof": model, "spikingjelly": SpikingJelly(model)}
        record[str(steps)] = {name: peak_memory(training_step(m, x, y), device) for name, m in sides.items()}
    return {"mib": record}
