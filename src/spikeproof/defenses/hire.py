"""HIRE-SNN: training with crafted input noise, at the cost of ordinary training (Kundu et al., 2021)."""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.attacks.threat import COUNTED, Threat
from spikeproof.defenses.base import Defense, Descend, Step, require_spiking
from spikeproof.defenses.variants import Variant, replace_neurons
from spikeproof.errors import InputError
from spikeproof.nn.encoders import DirectEncoder, RateEncoder
from spikeproof.nn.modes import assigned, modules_of
from spikeproof.nn.neuron import LIF
from spikeproof.records.settings import LARGEST, MOST, Number

# The noise for VGG, 0.013, as a share of the 8/255 that the authors test with.
RELATIVE_EPS = 0.013 / (8 / 255)
LOWEST_THRESHOLD = 0.01


class TunedLIF(Variant):
    """One learned leak and one learned threshold for the layer."""

    def __init__(self, plain: LIF) -> None:
        super().__init__(plain)
        self.learned_leak = nn.Parameter(torch.tensor(plain.leak))
        self.learned_threshold = nn.Parameter(torch.tensor(plain.threshold))

    def leak_at(self, step: int) -> Tensor:
        return self.learned_leak

    def threshold_at(self, step: int, membrane: Tensor, previous: Tensor | float) -> Tensor:
        return self.learned_threshold


class Hire(Defense):
    """Splits the T steps into periods. Each runs on x + κ from fresh membranes, and updates the weights.

    The noise κ starts at zero for each batch. Each backward pass also gives the next period's noise, κ ←
    clip(κ + step_size·sign(∇x), ±eps). Beside `at`, it comes on top of that attack's inputs. The STOD paper
    calls this method "AT".

    The authors fine-tune a converted network without batch norm. `ksouvik52/hiresnn2021` has no training
    code, so the update, the periods and the size of the noise could not be checked against it.
    """

    periods: int = Field(2, ge=2, le=MOST)
    """The number of periods, which must divide T. Event frames are shared out in order."""
    eps: Number | None = Field(None, ge=0, le=LARGEST)
    """The bound of the noise. The default is 0.41 of the recipe's ε, which is 0.013 at 8/255."""
    step_size: Number | None = Field(None, gt=0, le=LARGEST)
    """The step of the noise. The default is `eps`."""
    learn_neurons: bool = False
    """Also train one leak and one threshold for each layer, as the authors do. This runs in plain PyTorch."""

    conflicts: ClassVar[dict[str, str]] = dict.fromkeys(
        ("stod", "dlif", "feel", "hosnn"),
        "hire trains on part of the time steps, and the other needs them all",
    )

    def check_threat(self, name: str, threat: Threat) -> None:
        if threat.norm in COUNTED:
            raise InputError(f"{name} adds noise, which {threat.norm} does not allow. Use the defense ibp.")

    def modify(self, model: nn.Module) -> None:
        steps = require_spiking(model, "hire").shape_after("encoder")[0]
        if steps % self.periods:
            raise InputError(
                f"hire splits the time steps into {self.periods} equal periods, and T is {steps}. "
                "Set hire.periods to a divisor of T, or change steps."
            )
        if self.learn_neurons:
            replace_neurons(model, "hire", lambda plain, _: TunedLIF(plain))

    def update(self, step: Step, descend: Descend) -> None:
        eps = RELATIVE_EPS * step.threat.eps if self.eps is None else self.eps
        threat = replace(step.threat, eps=eps)
        *crafting, last = self._periods(step)
        noise = torch.zeros_like(last.x)
        encoders = modules_of(step.model, DirectEncoder | RateEncoder)  # Event frames have none.
        with assigned(encoders, "steps", encoders[0].steps // self.periods if encoders else None):
            for period in crafting:
                x = threat.project(period.x + noise, period.x).requires_grad_()
                descend(replace(period, x=x))
                assert x.grad is not None
                moved = x.detach() + (self.step_size or eps) * threat.steepest(x.grad.nan_to_num(0.0))
                noise = threat.project(moved, period.x) - period.x
            descend(replace(last, x=threat.project(last.x + noise, last.x)))

    def after_update(self, step: Step) -> None:
        for layer in modules_of(step.model, TunedLIF):
            layer.learned_leak.clamp_(0, 1)
            layer.learned_threshold.clamp_(min=LOWEST_THRESHOLD)

    def _periods(self, step: Step) -> list[Step]:
        """An image is shown in every period; event frames [N, T, C, H, W] are shared out in order."""
        x = step.x.detach()
        if x.ndim < 5:
            return [replace(step, x=x)] * self.periods
        pieces = zip(step.clean.chunk(self.periods, 1), x.chunk(self.periods, 1), strict=True)
        return [replace(step, clean=clean, x=frames) for clean, frames in pieces]
