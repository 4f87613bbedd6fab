"""Muon (Jordan et al., 2024) for convolutions, which brings a run of a few epochs much further than SGD does.

`torch.optim.Muon` takes only matrices and works in bfloat16, which most CPUs emulate slowly.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.devices import repeatable_convolutions
from spikeproof.nn.faster import linear

MOMENTUM = 0.8
# Directions with less than this share of the squared singular values' norm are rounding, and stay small.
FLOOR = 1e-5


class Muon(Optimizer):
    """Moves each weight by `lr` times its own norm, equally far along every direction of its momentum.

    The weight then goes back to that norm, which takes the place of weight decay.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    @repeatable_convolutions(full_precision=True)  # In TF32, rounding would exceed the floor and grow.
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].mul_(MOMENTUM).add_(weight.grad)
                direction = orthogonalized(weight.grad.add(momentum, alpha=MOMENTUM).flatten(1))
                norm = weight.norm()
                weight.sub_(_unit(direction).view(weight.shape) * (group["lr"] * norm))
                weight.mul_(norm / weight.norm())


def orthogonalized(matrix: Tensor) -> Tensor:
    """UVᵀ for the matrix USVᵀ, by products alone, so that nothing waits for the device or leaves it.

    It is Newton and Schulz's iteration on the smaller Gram matrix, scaled to raise the least singular value
    most. NaN passes on to the weights, where the loop reports it.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T.contiguous()
    matrix, eye = _unit(matrix), torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    gram = linear(matrix, matrix)
    size = (1 + FLOOR) * gram.norm().clamp(min=1e-30)
    # Each round multiplies the matrix by `factor`. Its singular values stay between `lowest` and 1.
    gram, product, lowest = gram / size + FLOOR * eye, eye, math.sqrt(FLOOR)
    while lowest < 1 - FLOOR:
        scale = math.sqrt(3 / (1 + lowest + lowest**2))
        factor = eye.mul(1.5 * scale).sub_(gram, alpha=scale**3 / 2)
        product = factor if product is eye else linear(factor, product.T)
        lowest *= 1.5 * scale - scale**3 / 2 * lowest**2
        if lowest < 1 - FLOOR:
            gram = linear(linear(factor, gram.T), factor)
    return linear(product * size.rsqrt(), matrix.T)


def _unit(tensor: Tensor) -> Tensor:
    return tensor / tensor.norm().clamp(min=1e-30)


def convolution_weights(model: nn.Module) -> set[int]:
    """The ids of the weights that Muon can train. One that starts at zero has no norm to move by."""
    layers = (m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    return {
        id(layer.weight) for layer in layers if isinstance(layer.weight, nn.Parameter) and layer.weight.any()
    }
