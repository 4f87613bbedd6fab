"""The rule for each PyTorch function that a walk understands.

A rule takes the function's own arguments, with a `View` in place of each tensor that depends on the input.
An argument that it does not name is refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeproof.graph import layers
from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.tracing.views import Builder, Rows, View


class Context(Protocol):
    graph: Builder

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` on weights, in a way that can be repeated when they have changed."""


Rule = Callable[..., View]
RULES: dict[Any, Rule] = {}


def _functions(names: str) -> list[Any]:
    """Each name as a function of torch, of torch.nn.functional and as a method, where it is one."""
    found = (getattr(home, name, None) for name in names.split() for home in (torch, F, Tensor))
    return [function for function in found if callable(function)]


def _rule(names: str, **fixed: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(_functions(names), partial(rule, **fixed)))
        return rule

    return register


# These tell a tensor's layout, and nothing of its values.
QUERIES = {
    *_functions("size dim numel stride is_contiguous is_floating_point __len__"),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")
    ),
}


# These take their values from the first argument, and only a type, a device or a shape from the others.
BORROWING_LAYOUT = set(_functions("to type_as expand_as view_as reshape_as"))


def _constants(*values: Any) -> None:
    if any(isinstance(value, View) for value in values):
        raise NotUnderstood("takes a weight or a setting that depends on the input")


def _each(value: int | Sequence[int], axes: int = 2) -> Any:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


def _rearrange(function: Callable[..., Tensor], _: Context, x: View, *arguments: Any, **named: Any) -> View:
    _constants(*arguments, *named.values())
    return replace(x, positions=function(x.positions, *arguments, **named))


_MOVES = "reshape flatten unflatten permute transpose swapaxes movedim squeeze unsqueeze expand repeat"
for _function in _functions(f"{_MOVES} tile repeat_interleave narrow select __getitem__"):
    RULES[_function] = partial(_rearrange, _function)
RULES[Tensor.view] = RULES[Tensor.reshape]


@_rule("expand_as", method=Tensor.expand)
@_rule("view_as reshape_as", method=Tensor.reshape)
def _like(_: Context, x: View, other: View | Tensor, *, method: Callable[..., Tensor]) -> View:
    return replace(
        x, positions=method(x.positions, (other.positions if isinstance(other, View) else other).shape)
    )


@_rule("stack", join=torch.stack)
@_rule("cat concat", join=torch.cat)
def _join(_: Context, parts: Sequence[Any], dim: int = 0, *, join: Callable[..., Tensor]) -> View:
    if not all(isinstance(part, View) and part.node == parts[0].node for part in parts):
        raise NotUnderstood("joins the outputs of different layers")
    return replace(parts[0], positions=join([part.positions for part in parts], dim))


@_rule("pad")
def _pad(_: Context, x: View, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> View:
    if value:
        raise NotUnderstood("pads with another value than zero")
    return replace(x, positions=F.pad(x.positions.double() + 1, pad, mode).long() - 1)


@_rule("clone contiguous detach to type_as float double")
def _copy(_: Context, x: View, *arguments: Any, **named: Any) -> View:
    return x


@_rule("dropout dropout1d dropout2d")
def _dropout(_: Context, x: View, p: float = 0.5, training: bool = True, inplace: bool = False) -> View:
    if training and p:
        raise NotUnderstood("stays random in eval mode")
    return x


@_rule("conv1d conv2d")
def _conv(
    on: Context,
    x: View,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> View:
    _constants(weight, bias)
    axes = weight.ndim - 2
    padding = padding if isinstance(padding, str) else _each(padding, axes)
    layer = layers.Conv(weight, bias, _each(stride, axes), padding, _each(dilation, axes), groups)
    return on.graph.through(layer, on.graph.rows(x, x.ndim - axes - 1))


@_rule("linear")
def _linear(on: Context, x: View, weight: Tensor, bias: Tensor | None = None) -> View:
    _constants(weight, bias)
    leading = min(on.graph.leading_axes(x), x.ndim - 1)
    return on.graph.through(layers.Linear(weight, bias), on.graph.rows(x, leading))


def _batch_norm(
    on: Context,
    x: View,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> View:
    _constants(running_mean, running_var, weight, bias)
    if training:
        raise NotUnderstood("normalizes by the batch, so a sample's result depends on the others")
    return on.graph.through(
        layers.BatchNorm(running_mean, running_var, weight, bias, eps), on.graph.rows(x, 1)
    )


RULES[F.batch_norm] = _batch_norm


def _planes(on: Context, x: View) -> Rows:
    return on.graph.rows(x, x.ndim - 3)


@_rule("avg_pool2d")
def _average_pool(
    on: Context,
    x: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> View:
    window = _each(kernel_size), _each(stride or kernel_size), _each(padding)
    layer = layers.AveragePool(*window, ceil_mode, count_include_pad, divisor_override)
    return on.graph.through(layer, _planes(on, x))


@_rule("adaptive_avg_pool2d")
def _adaptive_pool(on: Context, x: View, output_size: Any) -> View:
    height, width = x.positions.shape[-2:]
    rows, columns = (wanted or side for wanted, side in zip(_each(output_size), (height, width), strict=True))
    if height % rows or width % columns:
        return on.graph.through(layers.AdaptivePool((rows, columns)), _planes(on, x))
    return _average_pool(on, x, (height // rows, width // columns))


@_rule("max_pool2d")
def _max_pool(
    on: Context,
    x: View,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> View:
    window = _each(kernel_size), _each(stride or kernel_size), _each(padding), _each(dilation)
    return on.graph.through(layers.MaxPool(*window, ceil_mode), _planes(on, x))


@_rule("clamp clamp_ clip")
def _clamp(on: Context, x: View, min: float | None = None, max: float | None = None) -> View:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise NotUnderstood("has limits that are not two rising numbers")
    return on.graph.through(layers.Clip(float(low), float(high)), on.graph.rows(x))


@_rule("relu relu_", min_val=0.0, max_val=math.inf)
@_rule("relu6", min_val=0.0, max_val=6.0)
def _relu(on: Context, x: View, inplace: bool = False, *, min_val: float, max_val: float) -> View:
    return _clamp(on, x, min_val, max_val)


@_rule("hardtanh hardtanh_")
def _hardtanh(
    on: Context, x: View, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> View:
    return _clamp(on, x, min_val, max_val)


def _affine(on: Context, x: View, role: str, constant: Tensor | float) -> View:
    """x with a constant as the `role` of an `Affine` layer: its scale or its shift."""
    rows = on.graph.rows(x)
    if isinstance(constant, Tensor):
        shape = on.graph.nodes[rows.node].shape
        own = constant.shape[max(0, constant.ndim - len(shape)) :]
        if constant.numel() != math.prod(own) or torch.broadcast_shapes(own, shape) != shape:
            raise NotUnderstood(
                "uses a constant that differs between steps or samples, or enlarges its input"
            )
        constant = constant if own == constant.shape else on.derive(Tensor.reshape, constant, own)
    return on.graph.through(layers.Affine(**{role: constant}), rows)


@_rule("add add_ __add__ __radd__ __iadd__")
def _add(on: Context, x: Any, other: Any) -> View:
    x, other = (x, other) if isinstance(x, View) else (other, x)
    if not isinstance(other, View):
        return _affine(on, x, "shift", other)
    graph, shape = on.graph, torch.broadcast_shapes(x.positions.shape, other.positions.shape)
    views = [replace(view, positions=view.positions.expand(shape)) for view in (x, other)]
    leading = max(map(graph.leading_axes, views))
    first, second = (graph.rows(view, leading) for view in views)
    short, long = sorted((first, second), key=lambda rows: graph.nodes[rows.node].steps)
    steps = graph.nodes[short.node].steps
    wanted = long.numbers % graph.batch if steps == 1 else long.numbers
    if steps not in (1, graph.nodes[long.node].steps) or not torch.equal(short.numbers, wanted):
        raise NotUnderstood("adds different samples or time steps; to sum over time, use .sum or .mean")
    return graph.view(Rows(graph.add(layers.Add(), first.node, second.node), long.numbers))


@_rule("mul mul_ __mul__ __rmul__ __imul__")
def _multiply(on: Context, x: Any, other: Any) -> View:
    x, other = (x, other) if isinstance(x, View) else (other, x)
    _constants(other)
    return _affine(on, x, "scale", other)


@_rule("neg __neg__")
def _negate(on: Context, x: Any) -> Any:
    return _multiply(on, x, -1.0) if isinstance(x, View) else on.derive(lambda constant: -constant, x)


@_rule("sub sub_ __sub__ __isub__")
def _subtract(on: Context, x: Any, other: Any) -> View:
    return _add(on, x, _negate(on, other))


@_rule("rsub __rsub__")
def _subtract_from(on: Context, x: Any, other: Any) -> View:
    return _subtract(on, other, x)


@_rule("div div_ __truediv__ __itruediv__")
def _divide(on: Context, x: View, other: Any) -> View:
    _constants(other)
    return _multiply(on, x, on.derive(lambda constant: 1 / constant, other))


@_rule("mean", mean=True)
@_rule("sum", mean=False)
def _reduce(on: Context, x: View, dim: Any = (), keepdim: bool = False, *, mean: bool) -> View:
    """Over an image's two axes, over time, or both."""
    graph, axes = on.graph, sorted(axis % x.ndim for axis in _each(dim, 1))
    left = list(axes)
    if x.ndim >= 4 and left[-2:] == [x.ndim - 2, x.ndim - 1]:
        window, left = _each(x.positions.shape[-2:]), left[:-2]
        windows = math.prod(x.positions.shape[axis] for axis in left)
        pool = layers.AveragePool(window, window, divisor=None if mean else 1, windows=windows)
        x = graph.through(pool, _planes(on, x))
    if len(left) == 1:
        rows = graph.rows(x, max(graph.leading_axes(x), left[0] + 1))
        if graph.runs_in_time(rows, left[0]):
            total = graph.add(layers.Total(x.positions.shape[left[0]], mean), rows.node)
            x, left = graph.view(Rows(total, rows.numbers.narrow(left[0], 0, 1))), []
    if left or not axes:
        raise NotUnderstood("runs over other axes than time and an image's height and width")
    return x if keepdim else replace(x, positions=x.positions.squeeze(axes))
