"""Distilling a converted spiking network from its twin, on adversarial inputs (after Goldblum et al., 2020)."""

from typing import ClassVar

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor, nn

from spikeproof.defenses.base import Defense, Step, require_spiking
from spikeproof.models.twin import relu_twin
from spikeproof.records.settings import LARGEST


class Distill(Defense):
    """Adds weight·KL(teacher ‖ network). The teacher is the ReLU twin of the weights that the run starts from."""

    weight: float = Field(4.0, ge=0, le=LARGEST)
    """The weight of the KL divergence."""

    conflicts: ClassVar[dict[str, str]] = dict.fromkeys(
        ("ctrw", "dither", "stog", "hire"), "the teacher must give the same answer in every pass"
    )

    _teacher: nn.Module | None = PrivateAttr(None)

    def modify(self, model: nn.Module) -> None:
        require_spiking(model, "distill")

    def craft(self, step: Step) -> Tensor:
        # Before the first pass in train mode moves the batch norms.
        self._teacher_of(step)
        return step.x

    def loss(self, step: Step, loss: Tensor) -> Tensor:
        with torch.no_grad():
            taught = self._teacher_of(step)(step.x).float().log_softmax(1)
        learned = step.logits.mean(0).log_softmax(1)
        return loss + self.weight * nn.functional.kl_div(
            learned, taught, reduction="batchmean", log_target=True
        )

    def _teacher_of(self, step: Step) -> nn.Module:
        """Its weights are kept in the step's memory, so a resumed run finds those of the start."""
        if self._teacher is None:
            teacher = relu_twin(step.model)
            assert teacher is not None
            start = teacher.state_dict()
            teacher.load_state_dict({k: step.memory.setdefault(f"distill/{k}", t) for k, t in start.items()})
            self._teacher = teacher.eval().requires_grad_(False)
        return self._teacher
