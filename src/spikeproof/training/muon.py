"""Muon (Jordan et al., 2024) for convolutions, which brings a run of a few epochs much further than SGD does.

`torch.optim.Muon` takes only matrices and works in bfloat16, which most CPUs emulate slowly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

MOMENTUM = 0.8
# Directions with less than this share of the largest squared singular value are rounding, and stay small.
FLOOR = 1e-5


class Muon(Optimizer):
    """Moves each weight by `lr` times its own norm, equally far along every direction of its momentum.

    The weight then goes back to that norm, which takes the place of weight decay.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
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
    """UVᵀ for the matrix USVᵀ. It comes from the smaller Gram matrix, which is far cheaper than an SVD."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T.contiguous()
    matrix = _unit(matrix)
    # Not every device has `eigh`. NaN must pass on to the weights, where the loop reports it.
    squares, vectors = torch.linalg.eigh((matrix @ matrix.T).cpu().nan_to_num())
    scales = (squares.clamp(min=0) + FLOOR * squares[-1].clamp(min=1e-30)).rsqrt()
    return ((vectors * scales) @ vectors.T).to(matrix.device) @ matrix


def _unit(tensor: Tensor) -> Tensor:
    return tensor / tensor.norm().clamp(min=1e-30)


def convolution_weights(model: nn.Module) -> set[int]:
    """The ids of the weights that Muon can train. One that starts at zero has no norm to move by."""
    layers = (m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    return {
        id(layer.weight) for layer in layers if isinstance(layer.weight, nn.Parameter) and layer.weight.any()
    }
