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
from spikeproof.models.compact import compact, perceptron, signal_convnet
from spikeproof.models.convnet import convnet, vgg7, vgg11
from spikeproof.models.fixed import fixed
from spikeproof.models.nf_resnet import nf_resnet18
from spikeproof.models.resnet import cifar_resnet, resnet18
from spikeproof.models.sew_resnet import SEW_NEURON, sew_resnet18
from spikeproof.models.speck import SPECK_NEURON, speck
from spikeproof.models.spiking_wrn import spiking_wrn16
from spikeproof.models.vit import VIT_RECIPE, vit_small
from spikeproof.models.wide_resnet import wrn34_10
from spikeproof.nn.encoders import DirectEncoder, FrameEncoder, RateEncoder
from spikeproof.nn.random import reseed
from spikeproof.records.input import Kind
from spikeproof.records.settings import merged, validate

# For each kind of input, its axes and how many there may be.
SHAPES: dict[Kind, tuple[str, tuple[int, ...]]] = {
    "image": ("(C, H, W)", (3,)),
    "frames": ("(T, C, H, W)", (4,)),
    "signal": ("(C, L)", (2,)),
    "spikes": ("(T, F)", (2, 3)),
    "features": ("(F,)", (1,)),
}


@dataclass(frozen=True)
class Architecture:
    layers: Callable[[Blueprint], dict[str, nn.Module]]
    spiking: bool = False
    twin: str | None = None  # the ReLU network from the same definition
    defaults: Mapping[str, Any] = field(default_factory=dict)  # recipe keys that its authors set otherwise
    takes: tuple[Kind, ...] = ("image", "frames")


MODELS = {
    "spiking-convnet": Architecture(convnet, spiking=True, twin="convnet"),
    "spiking-compact": Architecture(compact, spiking=True),
    "spiking-mlp": Architecture(perceptron, spiking=True, takes=("spikes", "features")),
    "spiking-fixed": Architecture(fixed, spiking=True, takes=("spikes",)),
    "spiking-conv1d": Architecture(signal_convnet, spiking=True, takes=("signal",)),
    "spiking-speck": Architecture(
        speck, spiking=True, defaults={"neuron": SPECK_NEURON}, takes=("frames", "spikes")
    ),
    "spiking-vgg7": Architecture(vgg7, spiking=True, twin="vgg7"),
    "spiking-vgg11": Architecture(vgg11, spiking=True, twin="vgg11"),
    "spiking-wrn16": Architecture(spiking_wrn16, spiking=True),
    "spiking-nf-resnet18": Architecture(nf_resnet18, spiking=True),
    "sew-resnet18": Architecture(sew_resnet18, spiking=True, defaults={"neuron": SEW_NEURON}),
    "convnet": Architecture(convnet),
    "vgg7": Architecture(vgg7),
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

    `spiking-mlp` takes spike trains (T, F) or features (F,), and `spiking-conv1d` signals (C, L).
    `settings` are the recipe's model keys: `width`, `steps`, `copies`, `encoder`, `activation` and `neuron`.
    """
    architecture = look_up("model", name, MODELS)
    shape = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    whole = all(isinstance(number, Integral) for number in (*shape, classes))
    kind = next((kind for kind in architecture.takes if len(shape) in SHAPES[kind][1]), None)
    if not whole or kind is None or min(shape) < 1 or classes < 2:
        expected = " or ".join(SHAPES[kind][0] for kind in architecture.takes)
        raise InputError(
            f"Expected shape {expected} and at least 2 classes for {name}, found {shape} and {classes}. "
            "`spikeproof list` has models for other inputs."
        )
    defaults = {
        key: value for key, value in architecture.defaults.items() if key in ModelSettings.model_fields
    }
    chosen = validate(ModelSettings, merged(defaults, settings), f"Settings of {name}")
    if chosen.copies is not None and not architecture.twin:
        converted = ", ".join(name for name, each in MODELS.items() if each.twin)
        raise InputError(f"copies is for {converted}, and {name} has none. Leave it out.")
    timed = kind in ("frames", "spikes")
    plan = Blueprint(name, shape[timed:], classes, architecture.spiking, chosen)
    with seeds.global_seed(seed, "weights"):
        front = {"encoder": _encoder(plan, timed), "normalize": Normalize(plan.shape[0], len(plan.shape) - 1)}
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
