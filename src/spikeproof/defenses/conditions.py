"""Training under the noise and the faults that `spikeproof stress` measures."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, create_model
from torch import Tensor, nn

from spikeproof import seeds
from spikeproof.conditions.catalog import CONDITIONS, disturbed, faults_of
from spikeproof.conditions.modules import weights_of, with_faults
from spikeproof.conditions.sensor import Sensor, counts_events
from spikeproof.defenses.base import Defense, Descend, Step
from spikeproof.errors import InputError
from spikeproof.models.classifier import is_spiking

_MEANING = "The strength of that condition, as in `spikeproof stress`."
_FIELDS: dict[str, Any] = {
    name.replace("-", "_"): (float, Field(0.0, ge=0, le=condition.strongest, description=_MEANING))
    for name, condition in CONDITIONS.items()
}
_Strengths: Any = create_model("_Strengths", __base__=Defense, **_FIELDS)


class Conditions(_Strengths):
    """Adds noise to each sample, and the faults of a new chip to each batch. See docs/guides/stress.md."""

    crafts_attacks: ClassVar[bool] = False
    conflicts: ClassVar[dict[str, str]] = {"hire": "its own updates would pass the faults by"}

    def craft(self, step: Step) -> Tensor:
        assert step.spec is not None
        strengths = {name: most for name, most in self._strengths(step).items() if CONDITIONS[name].disturbs}
        for name in strengths:
            if reason := CONDITIONS[name].misfit(step.spec):
                raise InputError(f"Training cannot add {name}. {reason}")
        if not strengths:
            return step.x
        # mps draws neither Poisson nor binomial numbers.
        x = step.x.cpu() if step.x.device.type == "mps" else step.x
        generator = seeds.generator(step.seed, "conditions", device=x.device)
        drawn = {
            n: most * torch.rand(len(x), generator=generator, device=x.device)
            for n, most in strengths.items()
        }
        return disturbed(x, drawn, Sensor.of(step.spec, x), step.seed, generator).to(step.x.device)

    def update(self, step: Step, descend: Descend) -> None:
        faults = faults_of(self._strengths(step), seeds.derive(step.seed, "chip"))
        if not (faults.in_neurons or faults.in_weights):
            descend(step)
            return
        _refuse_out_of_reach(step.model, faults.in_neurons, faults.in_weights)
        passes = []

        def chip() -> AbstractContextManager[None]:
            passes.append(faults)
            return with_faults(step.model, faults)

        descend(replace(step, chip=chip))
        if not passes:
            raise InputError(
                "Another defense replaces the forward pass, so the chip's faults do not reach it. "
                "With that one, set only conditions of the inputs, such as conditions.background."
            )

    def _strengths(self, step: Step) -> dict[str, float]:
        chosen = {name.replace("_", "-"): strength for name, strength in self if strength}
        events = step.spec is not None and counts_events(step.spec)
        return chosen or {**({"background": 2.0} if events else {"gaussian-noise": 0.1}), "weight-noise": 0.1}


def _refuse_out_of_reach(model: nn.Module, neurons: bool, weights: bool) -> None:
    if neurons and not is_spiking(model):
        raise InputError(
            "Training gives faults only to spikeproof's own neurons, and this model has none. "
            "Use conditions.weight_noise or conditions.bit_flips."
        )
    if weights and not weights_of(model):
        raise InputError("Training cannot add faults of weights, since no weights were found in the model.")
    if getattr(model, "recompute", False):
        raise InputError("recompute would repeat each pass without its faults. Train without one of the two.")
