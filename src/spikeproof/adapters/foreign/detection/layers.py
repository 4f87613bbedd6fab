"""The spiking layers of a model, worked out from the surveys of two batch sizes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.calling.axes import SampleAxis
from spikeproof.adapters.foreign.detection.flats import Activation
from spikeproof.adapters.foreign.detection.staircases import Staircase
from spikeproof.adapters.foreign.detection.survey import Survey
from spikeproof.adapters.foreign.detection.thresholds import Threshold
from spikeproof.adapters.foreign.intercept import Key

SCRIPTED_STEP = re.compile(
    r"(Tensor|\)) = (aten::(gt|ge|lt|le|heaviside|sign|round|floor|ceil|trunc|fake_quantize\w*)\(|\^)"
)


@dataclass(eq=False)
class FoundLayer:
    """All time steps of one population of neurons."""

    module: str
    place: str
    shape: tuple[int, ...] = ()  # Of one call, without the samples' axis.
    weights: int = 0  # The set of weights that drive it, as in `Origin`.
    used: bool = False


@dataclass(frozen=True)
class SpikeCall:
    """One call of a layer. `end` and `start` are those of its `Activation`."""

    layer: FoundLayer
    step: Threshold | Staircase
    axis: SampleAxis
    own_gradient: bool
    end: Key | None
    start: tuple[Key, int] | None

    def fits(self, distance: Tensor) -> bool:
        return _apart_from(self.axis, distance) == self.layer.shape


@dataclass(frozen=True)
class SpikeMap:
    """Where a model spikes. It holds for every pass, since a call is known by its site and its count there."""

    layers: list[FoundLayer] = field(default_factory=list)
    obstacles: dict[FoundLayer, str] = field(default_factory=dict)  # Why a layer is out of reach.
    spikes: dict[Key, SpikeCall] = field(default_factory=dict)
    encoders: dict[Key, Threshold] = field(default_factory=dict)
    without_gradient: set[Hashable] = field(default_factory=set)

    @classmethod
    def blind(cls, place: str, reason: str) -> "SpikeMap":
        """The map of a model that could not be searched."""
        return cls([layer := FoundLayer("", place)], {layer: reason})

    @property
    def unreached(self) -> list[str]:
        blocked = filter(self.obstacles.__contains__, self.layers)
        return [f"{each.module or 'the model'} ({each.place}): {self.obstacles[each]}" for each in blocked]

    @cached_property
    def starts(self) -> dict[Key, int]:
        return dict(spike.start for spike in self.spikes.values() if spike.start)

    @cached_property
    def operations(self) -> set[str]:
        """The names of the tensor operations whose calls must be counted to find the spikes again."""
        keys = [*self.spikes, *self.starts, *(spike.end for spike in self.spikes.values() if spike.end)]
        return {site[0] for site, _ in keys if isinstance(site, tuple)}

    def cut_off(self, live: Collection[Key]) -> list[FoundLayer]:
        """The layers that the output needs, but none of whose calls is among the `live` ones."""
        settled = {self.spikes[key].layer for key in live} | self.obstacles.keys()
        return [layer for layer in self.layers if layer.used and layer not in settled]

    def narrowed(self, live: Collection[Key]) -> "SpikeMap":
        """The map once it is known which calls a gradient passes.

        A call that only serves a detached reset is dropped: it would cost time, and count twice for PDSG.
        """
        busy = {self.spikes[key].layer for key in live}
        return replace(
            self,
            obstacles=self.obstacles | dict.fromkeys(self.cut_off(live), "no gradient gets to it"),
            spikes={key: each for key, each in self.spikes.items() if key in live or each.layer not in busy},
        )


def map_spikes(
    model: nn.Module, fewer: Survey, more: Survey, find_axis: Callable[[Tensor, Tensor], SampleAxis | None]
) -> SpikeMap:
    """`find_axis` tells where the samples lie, from a tensor's values in the two surveys."""
    found = SpikeMap(without_gradient=more.without_gradient)
    in_fewer = {activation.key: activation for activation in fewer.activations}
    calls = [Counter(activation.key[0] for activation in survey.activations) for survey in (fewer, more)]
    axes: dict[object, SampleAxis | None] = {}
    for activation in more.activations:
        if activation.kind == "encoder" and not activation.end:
            if activation.used and isinstance(activation.step, Threshold):
                found.encoders[activation.key] = activation.step
        elif activation.used or activation.end or activation.kind == "function":
            site, smaller = activation.key[0], in_fewer.get(activation.key)
            alike = site, activation.values.shape
            if smaller and not axes.get(alike):
                axes[alike] = find_axis(smaller.values, activation.values)
            axis = axes.get(alike)
            # Without a sample axis it is a constant, unless the model makes one call for each sample.
            if axis or calls[1][site] > calls[0][site] > 0 or activation.kind == "opaque":
                _enter(found, activation, smaller, axis, activation.node.module in more.neuron_calls)
    counts = Counter(spike.layer for spike in found.spikes.values())
    for key, spike in found.spikes.items():
        if counts[spike.layer] == 1 and spike.axis == SampleAxis() and len(spike.layer.shape) in (2, 4):
            found.spikes[key] = replace(spike, axis=SampleAxis(time_second=True))
    for name in _scripted_steps(model, ""):
        found.layers.append(layer := FoundLayer(name, "TorchScript"))
        found.obstacles[layer] = "it may spike out of sight, so give the Python model"
    return found


def _scripted_steps(model: nn.Module, name: str) -> Iterator[str]:
    """The TorchScript modules that have weights and steps. Spikes between the two never come to light."""
    if not isinstance(model, torch.jit.ScriptModule):
        for child, part in model.named_children():
            yield from _scripted_steps(part, f"{name}.{child}".lstrip("."))
    elif SCRIPTED_STEP.search(str(getattr(model, "inlined_graph", ""))):
        yield from [name] * any(weight.ndim > 1 for weight in model.parameters())


def _enter(
    found: SpikeMap,
    activation: Activation,
    smaller: Activation | None,
    axis: SampleAxis | None,
    in_neuron: bool,
) -> None:
    node, step, shape = activation.node, activation.step, _apart_from(axis, activation.values) if axis else ()
    # One module may serve many layers, which differ in the weights that drive them.
    alike = (each for each in found.layers if (each.module, each.shape) == (node.module, shape))
    layer = next(
        (e for e in alike if in_neuron or e.weights == node.weights or e.weights & node.weights), None
    )
    if layer is None:
        found.layers.append(layer := FoundLayer(node.module, node.place, shape))
    layer.weights |= node.weights
    layer.used |= activation.used
    if activation.kind == "opaque" or step is None:
        found.obstacles[layer] = "it is flat almost everywhere, but no staircase of one membrane"
    elif axis is None:
        found.obstacles[layer] = (
            "it is called more often for a larger batch, as if the samples were time steps"
        )
    elif smaller and smaller.step and smaller.step.shapes != step.shapes:
        found.obstacles[layer] = "its threshold is worked out inside it, for each sample"
    else:
        function = activation.kind == "function" and activation.key[0] not in found.without_gradient
        own = function or activation.own_gradient or bool(activation.end)
        found.spikes[activation.key] = SpikeCall(layer, step, axis, own, activation.end, activation.start)


def _apart_from(axis: SampleAxis, tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape[: axis.axis], *tensor.shape[axis.axis + 1 :])
