"""Parametric Noise Injection into weights (He, Rakin and Fan, CVPR 2019)."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from torch.optim import Optimizer

from spikeproof.defenses.base import MakeOptimizer
from spikeproof.defenses.randomized import WEIGHTED, HalfAdversarial, other_attackers, weighted_layers
from spikeproof.nn.modes import modules_of
from spikeproof.nn.noise import ParametricNoise
from spikeproof.records.settings import LARGEST, Number


class Pni(HalfAdversarial):
    """Each convolution and linear layer uses W + a·std(W)·δ, with δ drawn at every pass, at inference too.

    a is learned without weight decay, and no gradient flows through std(W). The loss is half clean and half
    adversarial, and the attack aims against the predicted label.

    `elliothe/CVPR_2019_PNI` has `step_size = 0.01`. It trains for 160 epochs with Nesterov SGD at 0.1, cut
    tenfold at 80 and 120, with decay 3·10⁻⁴ and batches of 128.
    """

    conflicts: ClassVar[Mapping[str, str]] = other_attackers("pni")

    attack_from: Number = Field(5 / 160, ge=0, lt=1)
    scale: float = Field(0.25, ge=0, le=LARGEST)
    """Where a starts."""
    per: Literal["layer", "channel", "element"] = "layer"
    """What has an a of its own: each layer, each output channel or each element."""

    def modify(self, model: nn.Module) -> None:
        for layer in weighted_layers(model, "pni", WEIGHTED):
            weight = layer.weight
            assert isinstance(weight, Tensor)
            own_axes = {"layer": 0, "channel": 1, "element": weight.ndim}[self.per]
            shape = [size if axis < own_axes else 1 for axis, size in enumerate(weight.shape)]
            register_parametrization(layer, "weight", ParametricNoise(weight.new_full(shape, self.scale)))

    def optimizers(self, model: nn.Module, make: MakeOptimizer) -> list[Optimizer]:
        return [make([noise.scale for noise in modules_of(model, ParametricNoise)], weight_decay=0.0)]
