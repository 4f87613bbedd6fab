"""The spiking layers of a model, worked out from surveys of two batches."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.calling.axes import SampleAxis, find_sample_axis
from spikeproof.adapters.foreign.detection.activations import Survey
from spikeproof.adapters.foreign.detection.flats import Activation
from spikeproof.adapters.foreign.detection.staircases import Staircase
from spikeproof.adapters.foreign.detection.thresholds import COMPARISONS, Step
from spikeproof.adapters.foreign.intercept import Key

SCRIPTED_STEP = re.compile(
    r"(Tensor|\)) = (aten::(gt|ge|lt|le|heaviside|sign|round|floor|ceil|trunc|fake_quantize\w*)\(|\^)"
)


@dataclass(eq=False)
class Layer:
    """All steps of one population of neurons."""

    module: str
    place: str
    shape: tuple[int, ...]
    weights: int
    used: bool = False
    calls: int = 0
    thresholds: int = 1
    obstacle: str | None = None  # Why its backward pass cannot be swapped.

    def __str__(self) -> str:
        return f"{self.module or 'the model'} ({self.place}): {self.obstacle}"


@dataclass(frozen=True)
class Spike:
    """One call of a layer."""

    layer: Layer
    step: Step | Staircase
    axis: SampleAxis
    bare: bool  # A comparison or staircase with no gradient of its own.
    end: Key | None
    start: tuple[Key, int] | None

    def fits(self, distance: Tensor) -> bool:
        return _apart_from(self.axis, distance) == self.layer.shape


@dataclass
class Plan:
    layers: list[Layer] = field(default_factory=list)
    spikes: dict[Key, Spike] = field(default_factory=dict)
    encoders: dict[Key, Step] = field(default_factory=dict)
    flat_functions: set[type | str] = field(default_factory=set)  # Their backward pass gives nothing.

    @cached_property
    def starts(self) -> dict[Key, int]:
        return dict(spike.start for spike in self.spikes.values() if spike.start)

    @cached_property
    def operations(self) -> set[str]:
        """The names of the operations that make spikes. Only the calls of those need to be counted."""
        keys = [*self.spikes, *self.starts, *(spike.end for spike in self.spikes.values() if spike.end)]
        return COMPARISONS | {site[0] for site, _ in keys if isinstance(site, tuple)}

    @property
    def has_comparisons(self) -> bool:
        return any(spike.bare or spike.end or spike.start for spike in self.spikes.values())


def make_plan(fewer: Survey, more: Survey, fixed_batch: int | None = None) -> Plan:
    plan = Plan(flat_functions={site for site, passes in more.passes_gradient.items() if not passes})
    twins = {activation.key: activation for activation in fewer.activations}
    calls = [Counter(activation.key[0] for activation in survey.activations) for survey in (fewer, more)]
    axes: dict[object, SampleAxis | None] = {}
    for activation in more.activations:
        if activation.kind == "encoder" and not activation.end:
            if activation.used and isinstance(activation.step, Step):
                plan.encoders[activation.key] = activation.step
        elif activation.used or activation.end or activation.kind == "function":
            site, twin = activation.key[0], twins.get(activation.key)
            alike = site, activation.values.shape
            if twin and not axes.get(alike):
                axes[alike] = find_sample_axis(twin.values, activation.values, fixed_batch)
            axis = axes.get(alike)
            # Without a sample axis it is a constant, unless the model makes one call for each sample.
            if axis or calls[1][site] > calls[0][site] > 0 or activation.kind == "opaque":
                _enter(plan, activation, twin, axis, activation.module in more.neuron_calls)
    for key, spike in plan.spikes.items():
        if spike.layer.calls == 1 and spike.axis == SampleAxis() and len(spike.layer.shape) in (2, 4):
            plan.spikes[key] = replace(spike, axis=SampleAxis(time_second=True))
    return plan


def scripted_comparisons(model: nn.Module, name: str = "") -> list[Layer]:
    """TorchScript modules that compare tensors and have weights: spikes between the two never come to light."""
    if not isinstance(model, torch.jit.ScriptModule):
        children = ((f"{name}.{child}".lstrip("."), part) for child, part in model.named_children())
        return [layer for path, part in children for layer in scripted_comparisons(part, path)]
    compares = SCRIPTED_STEP.search(str(getattr(model, "inlined_graph", "")))
    if not (compares and any(weight.ndim > 1 for weight in model.parameters())):
        return []
    return [Layer(name, "TorchScript", (), 0, obstacle="it may spike out of sight, so give the Python model")]


def _enter(
    plan: Plan, found: Activation, twin: Activation | None, axis: SampleAxis | None, in_neuron: bool
) -> None:
    shape = _apart_from(axis, found.values) if axis else ()
    layer = next((layer for layer in plan.layers if _same(layer, found, shape, in_neuron)), None)
    if layer is None:
        plan.layers.append(layer := Layer(found.module, found.place, shape, found.weights))
    layer.weights, layer.used, layer.calls = (
        layer.weights | found.weights,
        layer.used or found.used,
        layer.calls + 1,
    )
    if found.kind == "opaque" or found.step is None:
        layer.obstacle = "it is flat almost everywhere, but no staircase of one membrane"
    elif axis is None:
        layer.obstacle = "its calls, not its tensors, grow with the batch (is --layout right?)"
    elif twin and twin.step and _sizes(twin.step) != _sizes(found.step):
        layer.obstacle = "its threshold is worked out inside it, for each sample"
    else:
        bare = found.bare if found.start else found.kind != "function" and not found.end
        plan.spikes[found.key] = Spike(layer, found.step, axis, bare, found.end, found.start)
        if isinstance(found.step, Staircase):
            layer.thresholds = max(layer.thresholds, found.step.thresholds.shape[1])


def _same(layer: Layer, found: Activation, shape: tuple[int, ...], in_neuron: bool) -> bool:
    """One module may serve many layers, which differ in the weights that drive them."""
    same_drive = in_neuron or layer.weights == found.weights or bool(layer.weights & found.weights)
    return (layer.module, layer.shape) == (found.module, shape) and same_drive


def _apart_from(axis: SampleAxis, tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape[: axis.axis], *tensor.shape[axis.axis + 1 :])


def _sizes(step: Step | Staircase) -> list[tuple[int, ...]]:
    if isinstance(step, Staircase):
        return [step.groups]
    return [getattr(part, "shape", ()) for part in (step.offset, step.height)]
