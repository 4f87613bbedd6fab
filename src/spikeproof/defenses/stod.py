"""Structured Temporal Orthogonal Decorrelation (Zhang, Hu and Min): Eq. 6 to 9."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer

from spikeproof.defenses.base import Defense, MakeOptimizer, Step, require_classifier, require_spiking
from spikeproof.errors import InputError
from spikeproof.nn.orthogonal import OrthogonalKernels, RiemannianSGD
from spikeproof.records.settings import LARGEST, MOST

PAPER_PATCHES = {32: 8, 224: 16}


class Stod(Defense):
    """Turns each time step's input by its own learned orthogonal matrix, patch by patch.

    It needs a spiking model with 2 ≤ T ≤ C·p², for C channels and patches of side p.
    """

    patch: int | None = Field(None, ge=1, le=MOST)
    """The side p. The default is the divisor of the image's side that lies nearest to a quarter of it, at
    most 16. If none comes within a factor of two, it is that quarter, and the leftover border passes
    unchanged.
    """
    start: Literal["householder", "shifts"] = "householder"
    """How the kernels start: as Eq. 7's reflections, or as shifts, which are mutually orthogonal."""
    learning_rate: float = Field(0.05, ge=0, le=LARGEST)
    """The kernels' rate. It follows the run's schedule, without momentum or decay."""
    gor: float = Field(0.05, ge=0, le=LARGEST)
    """The weight of the regularizer of Eq. 8."""
    gor_of_means: bool | None = None
    """Take the regularizer's cosines between the batch's means, as the authors' code does, and not per sample."""
    kernels: bool = True
    """Whether eval mode uses the kernels. An attack sees the mode that is scored."""

    replayable_steps: ClassVar[bool] = True

    def modify(self, model: nn.Module) -> None:
        model = require_spiking(model, "stod")
        steps, channels, height, width = model.shape_after("normalize")
        patch = self.patch or default_patch(min(height, width))
        if steps < 2:
            raise InputError(
                "stod makes time steps differ from each other, and T is 1. Set steps to 2 or more."
            )
        if patch > min(height, width):
            raise InputError(f"stod.patch is {patch}, more than images of {height}×{width} hold. Lower it.")
        layer = OrthogonalKernels if self.kernels else _KernelsInTrainingOnly
        model.insert_after("normalize", "stod", layer(channels, patch, steps, self.start))

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        return [RiemannianSGD(model.get_submodule("layers.stod").parameters(), self.learning_rate)]

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        transformed = require_classifier(step.model, "stod").output_of("stod", step.x)
        if self.gor_of_means:
            transformed = transformed.mean(1, keepdim=True)
        return loss + self.gor * OrthogonalKernels.regularizer(transformed)


class _KernelsInTrainingOnly(OrthogonalKernels):
    """The paper's "w.o. OK": eval mode leaves the kernels out."""

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs) if self.training else inputs


def default_patch(side: int) -> int:
    """The paper's size at 32 and 224 pixels; else the divisor of the side nearest a quarter of it.

    Where no divisor comes within a factor of two, as at 34 pixels, a quarter is used and leaves a border.
    Kernels grow with p⁴, so the default stops at the paper's largest, 16.
    """
    if side in PAPER_PATCHES:
        return PAPER_PATCHES[side]
    aim = min(max(side / 4, 1), 16)
    near = [p for p in range(1, 17) if side % p == 0 and aim / 2 < p < aim * 2]
    return min(near, key=lambda p: (abs(p - aim), -p), default=int(aim))
