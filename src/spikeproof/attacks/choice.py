"""A per-step choice of surrogate, after MDSE (Xu et al.): try several, keep the one that helps most."""

import torch
from torch import Tensor

from spikeproof.attacks.retime import one_step
from spikeproof.attacks.target import Loss, LossGradient, Target
from spikeproof.nn.gradients import ARCTAN, SIGMOID, TRIANGLE

SURROGATES = (TRIANGLE(1.0), SIGMOID(4.0), ARCTAN(4.0), ARCTAN(12.0))
TRIAL_STEP = 0.25


class ChoosingTarget(Target):
    """Each sample takes the gradient whose trial step of ε/4 raises its loss most.

    The loss at the current point cannot decide: the forward pass is the same under every surrogate.
    """

    def _slope(self, x: Tensor, loss: Loss, rows: Tensor) -> LossGradient:
        slopes = [self._backpropagate(x, loss, rows, surrogate) for surrogate in SURROGATES]
        gradients = torch.stack([slope.gradient for slope in slopes]).reshape(
            len(slopes), len(x), -1, *x.shape[1:]
        )
        chosen = []
        for column, candidates in enumerate(gradients.unbind(2)):
            trials = [loss(self._after_step(x, gradient, rows)) for gradient in candidates]
            best = torch.stack(trials).reshape(len(slopes), len(x), -1)[..., column].argmax(0)
            chosen.append(candidates[best, self._all_rows[: len(x)]])
        return slopes[0]._replace(gradient=torch.stack(chosen, 1).reshape(slopes[0].gradient.shape))

    def _after_step(self, x: Tensor, gradient: Tensor, rows: Tensor) -> Tensor:
        threat = self._threat
        if threat.norm == "shift":
            return self.logits(one_step(gradient.nan_to_num(0.0, 0.0, 0.0), self._x[rows], threat), rows)
        if threat.norm == "l0":
            return self.logits(threat.clip(x + threat.steepest(gradient)), rows)
        step = TRIAL_STEP * threat.eps * threat.steepest(gradient.nan_to_num(0.0, 0.0, 0.0))
        return self.logits(threat.project(x + step, self._x[rows]), rows)
