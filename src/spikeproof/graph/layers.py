"""The layers of a graph. Each maps sequences [T, N, ...] to one, and T is 1 for what is constant in time.

A new layer is a subclass of `Weighted`, `Averaging`, `Moving` or `Monotone`, which is all that running and
bounding it need to know.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self, dataclass_transform

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from spikeproof.errors import InputError
from spikeproof.nn.kernels.layout import channels_last
from spikeproof.nn.orthogonal import turn_patches
from spikeproof.nn.rates import with_gradient_of
from spikeproof.nn.step import Neuron, NeuronState, Number, neuron_step

Pair = tuple[int, int]


class NotUnderstood(InputError):
    """The model does something for which there is no rule. The message says what, and where."""


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False)
class Layer:
    """Its annotated attributes are its frozen settings. Most treat every step alike, and define only `per_step`."""

    # Set by a layer after which the whole network computes exactly, on whole numbers.
    whole_numbers: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return self.per_step(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def per_step(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def advance(self, *inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The output for some steps that follow those which left `state`, and the state after them."""
        return self(*inputs), None

    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self.settings()) if isinstance(leaf, Tensor)]

    def map(self, change: Callable[[Tensor], Tensor], every: bool = False) -> Self:
        """This layer with `change` applied to its floating-point tensors, or to `every` one."""
        if not self.tensors():
            return self
        settings = tree_map_only(
            Tensor, lambda t: change(t) if every or t.is_floating_point() else t, self.settings()
        )
        return replace(self, **settings)

    def outline(self) -> str:
        """Its kind and its settings, with each tensor as its shape."""
        return f"{type(self).__name__}{tree_map_only(Tensor, lambda t: list(t.shape), self.settings())}"


class Weighted(Layer):
    """Each output is a bias plus a sum of entries times their weights."""

    weight: Tensor
    bias: Tensor | None

    @property
    def terms(self) -> int:
        """The most products in one sum."""
        return self.weight[0].numel()


class Averaging(Layer):
    """Each output is a sum of entries, times one positive number."""

    def terms(self, shape: tuple[int, ...]) -> int:
        """The most entries in one sum, for samples of `shape`."""
        return math.prod(shape[-2:])


class Moving(Layer):
    """Each output is one entry of an input, or zero."""


class Monotone(Layer):
    """No output falls when an entry rises."""


class Input(Layer):
    """The model's input. With `frames`, the axis after the batch is time."""

    frames: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].transpose(0, 1) if self.frames else inputs[0][None]


class Conv(Weighted):
    """A convolution over one or two axes, padded with zeros."""

    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    groups: int

    def per_step(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 3:
            return F.conv1d(x, *self.settings().values())
        stride = self.stride
        if self.weight.shape[2:] == (1, 1) and self.padding in ((0, 0), "valid"):
            # See `StridedConv` for why the unread pixels are skipped first.
            x, stride = x[..., :: stride[0], :: stride[1]], (1, 1)
        return F.conv2d(
            channels_last(x), self.weight, self.bias, stride, self.padding, self.dilation, self.groups
        )


class TransposedConv(Weighted):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    dilation: tuple[int, ...]

    @property
    def terms(self) -> int:
        return self.weight[:, 0].numel()

    def per_step(self, x: Tensor) -> Tensor:
        return (F.conv_transpose1d if x.ndim == 3 else F.conv_transpose2d)(x, *self.settings().values())


class Linear(Weighted):
    def per_step(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class PatchKernels(Layer):
    """STOD's input layer, which has one matrix for each step."""

    kernels: Tensor
    patch: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        return turn_patches(inputs[0].expand(len(self.kernels), -1, -1, -1, -1), self.kernels, self.patch)


class BatchNorm(Layer):
    """Batch norm on its running statistics. The channels are the first axis of a sample."""

    mean: Tensor
    variance: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def per_step(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, self.mean, self.variance, self.weight, self.bias, eps=self.eps)

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """The layer as scale·x + shift, each with one entry for a channel."""
        scale = (self.variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return scale, (0 if self.bias is None else self.bias) - scale * self.mean


class Affine(Layer):
    """scale·x + shift, where both broadcast against one sample."""

    scale: Tensor | float = 1.0
    shift: Tensor | float = 0.0

    def per_step(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class AveragePool(Averaging):
    """`avg_pool2d`. With a `divisor` of 1 it sums each window.

    `windows` is how many of them the model adds up in one go, which matters only to the rounding.
    """

    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_padding: bool = True
    divisor: int | None = None
    windows: int = 1

    def terms(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.kernel) * self.windows

    def per_step(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(
            x, self.kernel, self.stride, self.padding, self.ceil_mode, self.count_padding, self.divisor
        )


class AdaptivePool(Averaging):
    """`adaptive_avg_pool2d` to a size that does not divide the image's."""

    size: Pair

    def per_step(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, self.size)


class MaxPool(Monotone):
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    ceil_mode: bool

    def per_step(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, *self.settings().values())


class AdaptiveMaxPool(Monotone):
    size: Pair

    def per_step(self, x: Tensor) -> Tensor:
        return F.adaptive_max_pool2d(x, self.size)


class Softmax(Layer):
    """Over a sample's last axis, or with `log` its logarithm."""

    log: bool

    def per_step(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1) if self.log else x.softmax(-1)


class Clip(Monotone):
    """A ReLU, plain or clipped. Either end may be infinite."""

    low: float
    high: float

    def per_step(self, x: Tensor) -> Tensor:
        return F.hardtanh(x, self.low, self.high)


class Reshape(Moving):
    """Each sample's entries in their order, in another shape."""

    shape: tuple[int, ...]

    def per_step(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)


class Select(Moving):
    """Each sample's entries at the flat positions `index`, with zero for −1: slices, permutations, padding."""

    index: Tensor

    def per_step(self, x: Tensor) -> Tensor:
        return F.pad(x.reshape(len(x), -1), (0, 1))[:, self.index]


class Concat(Moving):
    """The inputs side by side, along this `axis` of a sample."""

    axis: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        steps = max(map(len, inputs))
        return torch.cat([x.expand(steps, *x.shape[1:]) for x in inputs], self.axis + 2)


class Add(Layer):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0] + inputs[1]


class Round(Monotone):
    """The whole number nearest to scale·x, in float64. The gradient passes straight through."""

    whole_numbers: ClassVar[bool] = True  # Every sum after this layer is exact.
    scale: Number

    def per_step(self, x: Tensor) -> Tensor:
        scaled = x.double() * self.scale
        return with_gradient_of(scaled.round(), scaled) if x.requires_grad else scaled.round()


class Delay(Monotone):
    """Each entry of the input, so many `steps` later, and `initial` until then.

    It alone may read a later node, which closes a cycle. Its `steps` are then at least 1.
    """

    steps: Tensor | int
    initial: Number = 0.0

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.advance(*inputs)[0]

    def advance(self, *inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        (x,) = inputs
        if not (longest := int(torch.as_tensor(self.steps).max())):
            return x, None
        past = x if state is None else torch.cat([state, x])
        now = torch.arange(len(past) - len(x), len(past), device=x.device).view(-1, *[1] * (x.ndim - 1))
        then = (now - self.steps).expand(x.shape)
        return torch.where(then >= 0, past.gather(0, then.clamp(min=0)), self.initial), past[-longest:]


class NeuronLayer(Layer):
    """A constant input is the neurons' current at each of the `steps`."""

    puts_out: ClassVar[str]  # a field of `NeuronStep`
    neuron: Neuron
    steps: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.advance(inputs[0].expand(self.steps, *inputs[0].shape[1:]))[0]

    def advance(self, *inputs: Tensor, state: NeuronState | None = None, **firing: Any) -> tuple[Tensor, Any]:
        """`firing` goes to `neuron_step`."""
        outputs = []
        for current in inputs[0].unbind():
            step = neuron_step(self.neuron, state, current, **firing)
            state = step.state
            outputs.append(getattr(step, self.puts_out))
        return torch.stack(outputs), state


class Fire(NeuronLayer):
    """Neurons that put out their spikes."""

    puts_out = "spikes"


class Integrate(NeuronLayer):
    """Neurons that put out their membrane. Most never fire."""

    puts_out = "membrane"


class Readout(Layer):
    """One value for all the `steps`, which is constant in time."""

    steps: int

    def each_step(self, x: Tensor) -> Tensor:
        return x.expand(self.steps, *x.shape[1:]) if len(x) == 1 else x


class Total(Readout):
    """The sum over the steps, or their mean."""

    mean: bool

    def __call__(self, *inputs: Tensor) -> Tensor:
        x = self.each_step(inputs[0])
        return x.mean(0, keepdim=True) if self.mean else x.sum(0, keepdim=True)


class LastStep(Readout, Monotone):
    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0][-1:]


class Peak(Readout, Monotone):
    """The largest value of any step."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        return inputs[0].amax(0, keepdim=True)


@dataclass(frozen=True)
class Node:
    """A layer in its place. `name` is the module that ran it, and `inputs` are the numbers of its sources."""

    name: str
    layer: Layer
    inputs: tuple[int, ...]
    steps: int  # of the output
    shape: tuple[int, ...]  # of one sample's output at one step


@dataclass(frozen=True)
class Graph:
    """The nodes in the order in which they run. The first is the `Input`, and the last gives the logits.

    Layers hold the model's own parameters and buffers. A tensor that the model computes from those, such as
    a standardized weight, is held as it was during the walk; `recompute` gives its present value.
    """

    nodes: tuple[Node, ...]
    recompute: Callable[[Tensor], Tensor] = lambda tensor: tensor

    def __call__(self, x: Tensor) -> Tensor:
        """The logits [N, classes] for a batch in the model's own layout."""
        from spikeproof.graph.run import run

        return run(self, x)[-1][0]

    @property
    def whole_numbers(self) -> bool:
        """Whether it rounds its input, and computes exactly from there on."""
        return any(node.layer.whole_numbers for node in self.nodes)

    def map(self, change: Callable[[Tensor], Tensor], every: bool = False) -> "Graph":
        """This graph with `change` applied to its layers' floating-point tensors, or to `every` one."""
        return Graph(tuple(replace(node, layer=node.layer.map(change, every)) for node in self.nodes))

    def current(self) -> "Graph":
        """The graph for the model's present weights, differentiable with respect to them."""
        return self.map(self.recompute)

    def after(self, number: int) -> list[Layer]:
        """The later layers that the output of node `number` reaches."""
        reached = [number]
        for later, node in enumerate(self.nodes):
            reached += [later] if set(reached) & set(node.inputs) else []
        return [self.nodes[later].layer for later in reached[1:]]

    def readers(self, number: int) -> list[int]:
        """The nodes that take the output of node `number`."""
        return [place for place, node in enumerate(self.nodes) if number in node.inputs]


def same_layer(first: Layer, second: Layer, same: Callable[[Tensor, Tensor], bool] = torch.equal) -> bool:
    """Whether two layers have one type and the same settings, with `same` to compare their weights."""

    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return same(a, b) if a.is_floating_point() else torch.equal(a, b)
        return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b

    ours, theirs = (tree_leaves(layer.settings()) for layer in (first, second))
    return type(first) is type(second) and len(ours) == len(theirs) and all(map(equal, ours, theirs))
