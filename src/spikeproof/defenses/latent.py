"""Training a ReLU twin against the worst rounding, as in Park and Lee's latent adversarial training (2021).

A converted neuron's rate is its twin's activation, rounded to a multiple of 1/T, and an attacker can choose which
way thousands of them round. The inner attack's backward pass gives the loss's slope at every activation's input.
The training pass then moves each of those inputs up that slope, by a fixed amount.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from spikeproof.defenses.base import Step, require_classifier
from spikeproof.errors import InputError
from spikeproof.models.classifier import is_spiking
from spikeproof.nn.blocks import ConvBlock
from spikeproof.nn.modes import assigned, hooked, modules_of

RELUS = (nn.ReLU, nn.Hardtanh)
# For each block, and each activation outside of one: what is added to the activation's input.
Pushes = dict[nn.Module, Tensor]
# From such a place, the input [N, ...] before its last factor, and that factor by channel, to the push.
Visit = Callable[[nn.Module, Tensor, Tensor | None], Tensor | None]


def require_twin(model: nn.Module) -> None:
    twin = require_classifier(model, "at.latent")
    if len(twin.shape) > 3 or is_spiking(twin) or not any(isinstance(m, RELUS) for m in twin.modules()):
        raise InputError(
            "at.latent moves the ReLUs of a network on still images. Train a twin such as convnet with it, "
            "and convert that with --init. In a recipe that trains its twin, set twin.at.latent."
        )
    if twin.recompute:
        raise InputError("recompute would repeat the forward pass without at.latent. Use accumulate.")


@contextmanager
def finding_pushes(model: nn.Module, size: float) -> Iterator[Pushes]:
    """Each backward pass within the block fills the pushes anew."""
    pushes: Pushes = {}

    def watch(place: nn.Module, given: Tensor, factor: Tensor | None) -> None:
        sizes = size if factor is None else (size * factor.sign()).to(given.dtype)
        if given.requires_grad:
            given.register_hook(lambda slope: pushes.update({place: slope.sign().mul_(sizes)}))

    with _visiting(model, watch):
        yield pushes


@dataclass(kw_only=True)
class PushedStep(Step):
    """A step whose own logits come from pushed activations. Any other pass, as on clean inputs, is plain."""

    pushes: dict[int, Pushes]  # By seed, since each accumulated piece of a batch has one of its own.

    @cached_property
    def logits(self) -> Tensor:
        pushes = self.pushes.get(self.seed, {})
        with _visiting(self.model, lambda place, *_: pushes.get(place)):
            return self.logits_on(self.x)


@contextmanager
def _visiting(model: nn.Module, visit: Visit) -> Iterator[None]:
    """A hook would take an activation out of its block's kernel, so blocks call `visit` themselves."""

    def hook(activation: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        push = visit(activation, *inputs, None)
        return None if push is None else inputs[0] + push

    blocks = modules_of(model, ConvBlock)
    outside = set(modules_of(model, RELUS)) - {block.activation for block in blocks}
    with assigned(blocks, "push", visit), hooked(outside, hook):
        yield
