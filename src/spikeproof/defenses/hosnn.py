"""Homeostatic spiking networks: a threshold that follows the membrane's error (Geng and Li, 2023)."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from spikeproof.defenses.base import Defense, Preparation, Step
from spikeproof.defenses.companion import authors_attack
from spikeproof.defenses.variants import (
    Variant,
    check_shape,
    current_shapes,
    leaky_sums,
    neurons,
    other_neurons,
    recorded_currents,
    replace_neurons,
)
from spikeproof.errors import InputError
from spikeproof.nn.modes import modules_of
from spikeproof.nn.neuron import LIF
from spikeproof.nn.random import seeded_draws
from spikeproof.records.settings import LARGEST, MOST


class SynapticLIF(Variant):
    """Puts out a current instead of spikes: a[t] = a[t−1] + (s[t] − a[t−1]) / τₛ."""

    def __init__(self, plain: LIF, synapse_tau: float) -> None:
        super().__init__(plain)
        self.synapse_tau = synapse_tau

    def emit(self, spikes: Tensor) -> Tensor:
        return leaky_sums(spikes / self.synapse_tau, 1 - 1 / self.synapse_tau)


class HomeostaticLIF(SynapticLIF):
    """TA-LIF: θ[t] = θ[t−1] + η·(u[t] − u*[t]), with η learned per neuron and the signature u* fixed."""

    signature: Tensor

    def __init__(self, plain: LIF, shape: torch.Size, rate: float, synapse_tau: float) -> None:
        super().__init__(plain, synapse_tau)
        self.rates = nn.Parameter(torch.full(shape[1:], rate))
        self.register_buffer("signature", torch.zeros(shape))

    def drive(self, currents: Tensor) -> Tensor:
        check_shape((len(currents), *currents.shape[2:]), self.signature.shape, self)
        return currents

    def threshold_at(self, step: int, membrane: Tensor, previous: Tensor | float) -> Tensor:
        return self.rates * (membrane - self.signature[step]) + previous


@torch.no_grad()
def mean_membranes(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """The neural dynamic signature: each layer's membranes [T, ...], averaged over the samples."""
    layers, samples = neurons(model), 0
    sums: dict[str, Tensor] = {}
    with recorded_currents(layers.values()) as currents, seeded_draws(model, 0):
        for x, _ in batches:
            model(x)
            samples += len(x)
            for name, layer in layers.items():
                sums[name] = layer.trace(currents[layer]).membranes.sum(1) + sums.get(name, 0)
    return {name: total / samples for name, total in sums.items()}


class Hosnn(Defense):
    """The threshold moves by θ[t] = θ[t−1] + η·(u[t] − u*[t]), with η ≥ 0 learned for each neuron.

    u* is the neuron's mean membrane at each step in a reference network. A layer puts out the filtered
    current a[t] = a[t−1] + (s[t] − a[t−1])/τₛ in place of its spikes, and runs in plain PyTorch. The network
    starts from the reference's seed. To start from its trained weights, also pass that run as `--init`.

    `HHHHHejia/HoSNNs` differs in three ways. Its backward pass ignores the threshold's motion, while ours
    follows the true forward pass, so our attacks may find less robustness than published ones. It saves the
    mean of a[t] as u*, so our reading of u* is unchecked. It trains a spiking output layer with AdamW, where
    ours is linear.
    """

    rate: float = Field(0.2, ge=0, le=LARGEST)
    """Where η starts. At 0 the threshold stays fixed, as in the reference network."""
    synapse_tau: float = Field(3.0, ge=1, le=LARGEST)
    """The filter's time constant τₛ. At 1 the layer puts out plain spikes."""
    reference: str | None = None
    """A run with the same layers. Without it, this recipe is first trained with `rate = 0` and no other
    defense.
    """
    reference_epochs: int | None = Field(None, ge=1, le=MOST)
    """The epochs of that first training. The default is the recipe's."""

    recipe_defaults: ClassVar[dict[str, Any]] = {
        "neuron": {"tau": 5.0, "reset": "hard", "surrogate": "sigmoid:5"},
        "at": authors_attack(0.25),
    }
    conflicts: ClassVar[dict[str, str]] = other_neurons("hosnn")

    def modify(self, model: nn.Module) -> None:
        replace_neurons(model, "hosnn", self._neuron)

    def prepare(self, model: nn.Module, preparation: Preparation) -> None:
        if not self.rate:
            return
        changes: dict[str, Any] = {"defense": "hosnn", "hosnn": {"rate": 0, "synapse_tau": self.synapse_tau}}
        if self.reference_epochs:
            changes["epochs"] = self.reference_epochs
        reference = preparation.reference(self.reference, **changes)
        if not neurons(reference) or _outline(reference) != _outline(model):
            raise InputError(
                f"hosnn.reference is {self.reference}, whose neurons are not laid out as this model's. Give a "
                "run with the same model, width, steps and input size, or leave it out to have one trained."
            )
        for name, signature in mean_membranes(reference, preparation.batches()).items():
            model.get_buffer(f"{name}.signature").copy_(signature)

    def after_update(self, step: Step) -> None:
        for layer in modules_of(step.model, HomeostaticLIF):
            layer.rates.clamp_(min=0)

    def _neuron(self, plain: LIF, shape: torch.Size) -> Variant:
        if self.rate:
            return HomeostaticLIF(plain, shape, self.rate, self.synapse_tau)
        return SynapticLIF(plain, self.synapse_tau)


def _outline(model: nn.Module) -> object:
    return current_shapes(model, "hosnn"), model.shape
