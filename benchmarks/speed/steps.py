"""The work that is timed, how it is timed, and the check that two networks compute the same."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeproof.attacks.losses import LOSSES
from spikeproof.nn.faster import FasterForms
from spikeproof.nn.gradients import GradientRun, swapped_layers

Step = Callable[[], object]
SHORT_MS = 400


def training_step(model: nn.Module, x: Tensor, y: Tensor, precision: torch.dtype = torch.float32) -> Step:
    """Forward, backward and SGD. At rate zero the update costs the same, and the weights stay equal."""
    optimizer = torch.optim.SGD(model.train().parameters(), 0.0, 0.9, weight_decay=5e-4, foreach=True)

    def step() -> None:
        with torch.autocast(x.device.type, torch.bfloat16, precision != torch.float32, cache_enabled=False):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def input_gradient(model: nn.Module, run: GradientRun, x: Tensor, y: Tensor) -> Tensor:
    run.begin_pass()
    x = x.detach().requires_grad_()
    with swapped_layers(model, run):
        return torch.autograd.grad(LOSSES["margin"](model(x), y).sum(), x)[0]


def attack_step(model: nn.Module, run: GradientRun, x: Tensor, y: Tensor) -> Step:
    """As in an audit, where our layers may take their faster forms."""
    model.eval().requires_grad_(False)
    fast = FasterForms(coarse=True)

    def step() -> Tensor:
        with fast.allowed():
            return (x + input_gradient(model, run, x, y).sign() / 255).clamp(0, 1)

    return step


def interleaved(steps: Mapping[str, Step], rounds: int, device: str = "cpu") -> dict[str, float]:
    """Each step's median time in milliseconds. The steps take turns, so that drift hits all alike.

    A first round does not count. A short step is also called once before each timing, so that it finds the
    caches and the allocator as it would in a loop of its own.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    wait = getattr(torch, torch.device(device).type).synchronize
    for _ in range(1 + rounds):
        for name, step in steps.items():
            if times[name] and min(times[name]) < SHORT_MS:
                step()
            wait()
            start = time.perf_counter()
            step()
            wait()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: round(statistics.median(series[1:]), 2) for name, series in times.items()}


def peak_memory(step: Step, device: str = "cpu") -> float:
    """The most MiB that PyTorch holds during a step, above what it held before."""
    step()
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        step()
        return round((torch.accelerator.max_memory_allocated() - before) / 2**20, 1)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return round(max(itertools.accumulate(changes)) / 2**20, 1)


def require_close(what: str, found: Tensor, expected: Tensor, tolerance: float) -> float:
    """The median over rows of the relative gap. One spike that rounds the other way can spoil a row."""
    found, expected = found.detach().flatten(1), expected.detach().flatten(1)
    gap = ((found - expected).norm(dim=1) / expected.norm(dim=1)).median().item()
    if not gap < tolerance:
        raise SystemExit(f"{what} differ by {gap:.1e}, so their times cannot be compared.")
    return float(f"{gap:.1e}")
