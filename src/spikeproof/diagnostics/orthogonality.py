"""STOD's kernels: how orthogonal they are, how alike, and what they cost (Eq. 47)."""

import statistics
import time

import torch
from torch import Tensor, nn

from spikeproof.diagnostics.collinearity import cosine_matrix
from spikeproof.diagnostics.observing import names_of
from spikeproof.nn.modes import assigned, hooked
from spikeproof.nn.orthogonal import OrthogonalKernels
from spikeproof.records.diagnosis import Kernels

ROUNDS = 5


@torch.no_grad()
def measure_kernels(model: nn.Module, x: Tensor) -> list[Kernels]:
    found = []
    for layer, name in names_of(model, OrthogonalKernels).items():
        with_kernels, without = (
            _inference_seconds(model, layer, x) if _in_use(model, layer, x) else (None, None)
        )
        found.append(
            Kernels(
                layer=name,
                patch=layer.patch,
                orthogonality_error=layer.orthogonality_error(),
                cosines=cosine_matrix([layer.kernels.flatten(1)]).tolist(),
                parameters=layer.kernels.numel(),
                batch_size=len(x),
                seconds_with=with_kernels,
                seconds_without=without,
            )
        )
    return found


def _in_use(model: nn.Module, layer: OrthogonalKernels, x: Tensor) -> bool:
    changed = []
    with hooked([layer], after=lambda _, inputs, output: changed.append(output is not inputs[0])):
        model(x[:1])
    return any(changed)


def _inference_seconds(model: nn.Module, layer: OrthogonalKernels, x: Tensor) -> tuple[float, float]:
    """Medians with and without the kernels, timed in turns after a first round that warms up."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for enabled in [True, False] * (ROUNDS + 1):
        with assigned([layer], "enabled", enabled):
            start = time.perf_counter()
            model(x).cpu()
            seconds[enabled].append(time.perf_counter() - start)
    return statistics.median(seconds[True][1:]), statistics.median(seconds[False][1:])
