"""The table of architectures, and `build`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

from torch import nn

from spikeproof import seeds
from spikeproof.errors import InputError, look_up
from spikeproof.models.blueprint import Blueprint, ModelSettings
from spikeproof.models.classifier import Classifier, Normalize
from spikeproof.models.compact import compact
from spikeproof.models.convnet import convnet, vgg11
from spikeproof.models.nf_resnet import nf_resnet18
from spikeproof.models.resnet import cifar_resnet, resnet18
from spikeproof.models.sew_resnet import SEW_NEURON, sew_resnet18
from spikeproof.models.spiking_wrn import spiking_wrn16
from spikeproof.models.vit import VIT_RECIPE, vit_small
from spikeproof.models.wide_resnet import wrn34_10
from spikeproof.nn.encoders import DirectEncoder, FrameEncoder, RateEncoder
from spikeproof.nn.random import reseed
from spikeproof.records.settings import merged, validate


@dataclass(frozen=True)
class Architecture:
    layers: Callable[[Blueprint], dict[str, nn.Module]]
    spiking: bool = False
    twin: str | None = None  # the ReLU network from the same definition
    defaults: Mapping[str, Any] = field(default_factory=dict)  # recipe keys that its authors set otherwise


MODELS = {
    "spiking-convnet": Architecture(convnet, spiking=True, twin="convnet"),
    "spiking-compact": Architecture(compact, spiking=True),
    "spiking-vgg11": Architecture(vgg11, spiking=True, twin="vgg11"),
    "spiking-wrn16": Architecture(spiking_wrn16, spiking=True),
    "spiking-nf-resnet18": Architecture(nf_resnet18, spiking=True),
    "sew-resnet18": Architecture(sew_resnet18, spiking=True, defaults={"neuron": SEW_NEURON}),
    "convnet": Architecture(convnet),
    "vgg11": Architecture(vgg11),
    "resnet18": Architecture(resnet18),
    "resnet20": Architecture(partial(cifar_resnet, depth=20)),
    "resnet32": Architecture(partial(cifar_resnet, depth=32)),
    "resnet44": Architecture(partial(cifar_resnet, depth=44)),
    "resnet56": Architecture(partial(cifar_resnet, depth=56)),
    "wrn34-10": Architecture(wrn34_10),
    "vit-s": Architecture(vit_small, defaults=VIT_RECIPE),
}


def build(name: str, *, shape: Sequence[int], classes: int, seed: int = 0, **settings: Any) -> Classifier:
    """An untrained model for images of `shape` (C, H, W), or event frames of `shape` (T, C, H, W).

    `settings` are the recipe's model keys: `width`, `steps`, `encoder`, `activation` and `neuron`.
    """
    architecture, shape = (
        look_up("model", name, MODELS),
        tuple(shape) if isinstance(shape, Iterable) else (shape,),
    )
    whole = all(isinstance(number, Integral) for number in (*shape, classes))
    if not whole or len(shape) not in (3, 4) or min(shape) < 1 or classes < 2:
        raise InputError(
            f"Expected shape (C, H, W) or (T, C, H, W) and at least 2 classes, found {shape} and {classes}."
            " The built-in models take images and event frames. For other inputs, give a model of your own."
        )
    defaults = {
        key: value for key, value in architecture.defaults.items() if key in ModelSettings.model_fields
    }
    chosen = validate(ModelSettings, merged(defaults, settings), f"Settings of {name}")
    plan = Blueprint(name, (shape[-3], shape[-2], shape[-1]), classes, architecture.spiking, chosen)
    with seeds.global_seed(seed, "weights"):
        front = {"encoder": _encoder(plan, events=len(shape) == 4), "normalize": Normalize(shape[-3])}
        model = Classifier({**front, **architecture.layers(plan)}, shape, classes)
    reseed(model, seed)
    return model


def _encoder(plan: Blueprint, events: bool) -> nn.Module:
    if plan.settings.encoder == "direct":
        return FrameEncoder() if events else DirectEncoder(plan.settings.steps if plan.spiking else 1)
    if events or not plan.spiking:
        reason = "event frames are spikes already" if events else f"{plan.name} has no time steps"
        raise InputError(f'Rate coding does not apply here: {reason}. Use encoder = "direct".')
    return RateEncoder(plan.settings.steps)
