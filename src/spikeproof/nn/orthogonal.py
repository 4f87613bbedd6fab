"""STOD's input layer and its optimizer (Zhang, Hu and Min, "Breaking Gradient Temporal Collinearity")."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from spikeproof.errors import InputError, look_up

MAX_KERNEL_ENTRIES = 1 << 28


class OrthogonalKernels(nn.Module):
    """Multiply every p×p patch by an orthogonal matrix O[t] of its time step (Eq. 6).

    [T, N, C, H, W] in and out. A border that no whole patch covers passes unchanged. Train `kernels` with
    `RiemannianSGD` and no other optimizer. With `enabled = False` the layer is the identity ("w.o. OK").
    """

    def __init__(
        self, channels: int, patch: int, steps: int, start: Literal["householder", "shifts"] = "householder"
    ) -> None:
        super().__init__()
        size = channels * patch**2
        if steps > size:
            raise InputError(
                f"T = {steps} steps need {steps} different kernels, but a patch of {channels}×{patch}×{patch} "
                f"allows only {size}. Use a larger patch or fewer steps."
            )
        if steps * size**2 > MAX_KERNEL_ENTRIES:
            raise InputError(
                f"A patch of {patch} gives {steps * size**2:,} kernel entries, and the limit is "
                f"{MAX_KERNEL_ENTRIES:,}. Use a smaller patch."
            )
        make = look_up("start", start, {"householder": householder_start, "shifts": shift_start})
        self.patch, self.enabled = patch, True
        self.kernels = nn.Parameter(make(steps, size))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.enabled:
            return inputs
        self._check(inputs)
        return turn_patches(inputs, self.kernels, self.patch)

    @staticmethod
    def regularizer(outputs: Tensor) -> Tensor:
        """GOR (Eq. 8): Σ over i < j of cos²(X′[i], X′[j]) for each sample, averaged over the batch."""
        directions = nn.functional.normalize(outputs.flatten(2).transpose(0, 1).float(), dim=2)
        return (directions @ directions.mT).square().triu(1).sum((1, 2)).mean()

    def orthogonality_error(self) -> float:
        """The largest entry of |OᵀO − I| over all steps."""
        kernels = self.kernels.detach().cpu().double()
        return float((kernels.mT @ kernels - torch.eye(kernels.shape[-1])).abs().max())

    def extra_repr(self) -> str:
        return f"patch={self.patch}, steps={len(self.kernels)}, enabled={self.enabled}"

    def _check(self, inputs: Tensor) -> None:
        steps, channels = len(self.kernels), self.kernels.shape[1] // self.patch**2
        if inputs.ndim != 5 or (inputs.shape[0], inputs.shape[2]) != (steps, channels):
            raise InputError(f"Expected inputs [{steps}, N, {channels}, H, W], found {list(inputs.shape)}.")
        if min(inputs.shape[-2:]) < self.patch:
            raise InputError(f"A patch of {self.patch} does not fit in images of {list(inputs.shape[-2:])}.")


def turn_patches(inputs: Tensor, kernels: Tensor, p: int) -> Tensor:
    """Multiply the p×p patches of inputs [T, N, C, H, W] by their step's kernel."""
    steps, batch, channels, height, width = inputs.shape
    rows, columns = height // p, width // p
    covered = inputs[..., : rows * p, : columns * p]
    patches = covered.reshape(steps, batch, channels, rows, p, columns, p).permute(0, 1, 3, 5, 2, 4, 6)
    turned = patches.reshape(steps, -1, channels * p * p) @ kernels
    turned = turned.view(patches.shape).permute(0, 1, 4, 2, 5, 3, 6).reshape(covered.shape)
    if covered.shape == inputs.shape:
        return turned
    outputs = inputs.clone(memory_format=torch.contiguous_format)
    outputs[..., : rows * p, : columns * p] = turned
    return outputs


def householder_start(steps: int, size: int) -> Tensor:
    """The identity, then reflections about e₁ − e_j (Eq. 7). Each one swaps two pixels of the patch."""
    identity = torch.eye(size)
    normals = identity[0] - identity[:steps]
    # Every normal has squared length 2, but for the first, which is zero and leaves the identity.
    return identity - normals[:, :, None] * normals[:, None, :]


def shift_start(steps: int, size: int) -> Tensor:
    """Cyclic shifts, which are mutually orthogonal: tr(O[i]ᵀO[j]) = 0."""
    return torch.stack([torch.eye(size).roll(shift, dims=1) for shift in range(steps)])


class RiemannianSGD(torch.optim.Optimizer):
    """Gradient descent that keeps square matrices [..., d, d] orthogonal.

    One Cayley step, scaled as on geoopt's canonical Stiefel manifold:
    with A = lr·(G·Oᵀ − O·Gᵀ), O ← (I + A)⁻¹(I − A)·O.
    """

    def __init__(self, params: Iterable[Tensor], lr: float = 0.05) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is not None:
                    matrix.copy_(_reorthogonalize(_cayley(matrix, matrix.grad, group["lr"])))
        return loss


def _cayley(matrix: Tensor, gradient: Tensor, rate: float) -> Tensor:
    outer = gradient @ matrix.mT
    system = (outer - outer.mT) * rate
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    # (I + A)⁻¹(I − A) = 2(I + A)⁻¹ − I. I + A is never singular, so the check, a host sync, is skipped.
    return 2 * torch.linalg.solve_ex(system, matrix, check_errors=False).result - matrix


def _reorthogonalize(matrix: Tensor) -> Tensor:
    """One Newton–Schulz step, without which float32 rounding adds up over a long run."""
    return 1.5 * matrix - 0.5 * matrix @ (matrix.mT @ matrix)
