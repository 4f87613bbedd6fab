"""The rule for each PyTorch function that a walk understands.

A rule takes the function's own arguments, with a `View` in place of each tensor that depends on the input.
An argument that it does not name is refused.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from spikeproof.graph import layers
from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.tracing.constants import Constants
from spikeproof.graph.tracing.views import Builder, Rows, Unread, View


class Context(Protocol):
    graph: Builder
    constants: Constants


Rule = Callable[..., Any]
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
_ATTRIBUTES = (
    "shape ndim dtype device layout is_cpu is_cuda is_mps is_sparse requires_grad grad_fn is_leaf _version"
)
QUERIES = {
    *_functions(
        "size dim ndimension numel nelement stride is_contiguous is_floating_point get_device __len__"
    ),
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
}
# These take their values from the first argument, and only a type, a device or a shape from the others.
BORROWING_LAYOUT = set(_functions("to type_as expand_as view_as reshape_as"))
# These take only that from the first.
LIKE = set(
    _functions("zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_tensor")
)
_STEPS = set(_functions("gt ge lt le __gt__ __ge__ __lt__ __le__ heaviside sign floor round"))
PARTIAL_SUM = "sums over some of the steps; sum over all of them, in their order"


def unknown_function(function: Any) -> NotUnderstood:
    if function in _STEPS:
        return NotUnderstood(
            "has no rule, and looks like a hand-made neuron; there are bounds for spikeproof.nn.LIF and for the usual "
            "neurons of snnTorch, SpikingJelly, Norse and Sinabs"
        )
    return NotUnderstood("has no rule")


def _constants(*values: Any) -> None:
    if any(isinstance(value, View) for value in values):
        raise NotUnderstood("takes a weight or a setting that depends on the input")


def _each(value: int | Sequence[int], axes: int = 2) -> Any:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


def _rearrange(function: Callable[..., Any], _: Context, x: View, *arguments: Any, **named: Any) -> Any:
    _constants(x.positions, *tree_leaves((arguments, named)))
    return tree_map(
        lambda positions: replace(x, positions=positions), function(x.positions, *arguments, **named)
    )


_MOVES = (
    "reshape flatten unflatten permute transpose t swapaxes movedim moveaxis squeeze unsqueeze expand repeat"
)
for _function in _functions(
    f"{_MOVES} tile repeat_interleave narrow select __getitem__ unbind split chunk flip"
):
    RULES[_function] = partial(_rearrange, _function)
RULES[Tensor.view] = RULES[Tensor.reshape]


@_rule("__setitem__")
def _write(_: Context, x: View | Tensor, index: Any, value: Any) -> View:
    """A record of the steps that is filled in one by one."""
    _constants(*tree_leaves(index))
    positions = x.positions.clone() if isinstance(x, View) else torch.where(x == 0, -1, -2)
    if not isinstance(value, View) or (isinstance(x, View) and x.node != value.node):
        raise NotUnderstood(
            "writes the outputs of different layers into one tensor; join them with torch.cat"
        )
    positions[index] = value.positions
    return replace(value, positions=positions)


@_rule("interpolate")
def _enlarge(
    _: Context, x: View, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **named: Any
) -> View:
    if not mode.startswith("nearest"):
        raise NotUnderstood(f"has the mode {mode}; use nearest")
    return replace(x, positions=F.interpolate(x.positions.double(), size, scale_factor, mode, **named).long())


@_rule("expand_as", method=Tensor.expand)
@_rule("view_as reshape_as", method=Tensor.reshape)
def _like(_: Context, x: View, other: View | Tensor, *, method: Callable[..., Tensor]) -> View:
    return replace(
        x, positions=method(x.positions, (other.positions if isinstance(other, View) else other).shape)
    )


@_rule("cat concat concatenate")
def _join(on: Context, tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> View:
    graph, dim = on.graph, dim if axis is None else axis
    if not all(isinstance(part, View) for part in tensors):
        raise NotUnderstood("joins a constant to values that depend on the input")
    if len({part.node for part in tensors}) == 1:
        return replace(tensors[0], positions=torch.cat([part.positions for part in tensors], dim))
    leading, dim = max(map(graph.leading_axes, tensors)), dim % tensors[0].ndim
    if dim < leading:
        raise NotUnderstood(
            "joins the outputs of different layers as samples or steps; apply one layer at every step"
        )
    parts = [graph.rows(part, leading) for part in tensors]
    node = graph.add(layers.Concat(dim - leading), *(part.node for part in parts))
    return graph.view(Rows(node, _shared_numbers(graph, parts, "joins")))


@_rule("stack")
def _stack(on: Context, tensors: Sequence[Any], dim: int = 0) -> View:
    parts = [replace(t, positions=t.positions.unsqueeze(dim)) if isinstance(t, View) else t for t in tensors]
    return _join(on, parts, dim)


def _shared_numbers(graph: Builder, parts: Sequence[Rows], verb: str) -> Tensor:
    """The rows that all parts are at. A constant is at every step."""
    longest = max(parts, key=lambda rows: graph.nodes[rows.node].steps)
    for rows in parts:
        steps = graph.nodes[rows.node].steps
        wanted = longest.numbers % graph.batch if steps == 1 else longest.numbers
        if steps not in (1, graph.nodes[longest.node].steps) or not torch.equal(rows.numbers, wanted):
            raise NotUnderstood(
                f"{verb} different samples or time steps; only a feed-forward network has bounds"
            )
    return longest.numbers


@_rule("pad")
def _pad(_: Context, x: View, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> View:
    if value:
        raise NotUnderstood("pads with another value than zero")
    return replace(x, positions=F.pad(x.positions.double() + 1, pad, mode).long() - 1)


@_rule("clone contiguous detach to type_as float double")
def _copy(_: Context, x: View, *arguments: Any, **named: Any) -> View:
    return x


@_rule("dropout dropout1d dropout2d dropout3d")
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


@_rule("conv_transpose1d conv_transpose2d")
def _transposed_conv(
    on: Context,
    x: View,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> View:
    _constants(weight, bias)
    axes = weight.ndim - 2
    stride, padding, output_padding, dilation = (
        _each(n, axes) for n in (stride, padding, output_padding, dilation)
    )
    layer = layers.TransposedConv(weight, bias, stride, padding, output_padding, groups, dilation)
    return on.graph.through(layer, on.graph.rows(x, x.ndim - axes - 1))


@_rule("matmul __matmul__ mm")
def _product(on: Context, x: View, other: Tensor) -> View:
    _constants(other)
    if other.ndim != 2:
        raise NotUnderstood("multiplies by something other than a matrix")
    return _linear(on, x, on.constants.derive(Tensor.t, other))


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


@_rule("lp_pool2d")
def _sum_pool(
    on: Context, x: View, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> View:
    """Sinabs' `SumPool2d`, which multiplies each window's mean by its size."""
    if norm_type != 1 or ceil_mode:
        raise NotUnderstood("is no plain sum; use norm_type 1 without ceil_mode")
    return _average_pool(on, x, kernel_size, stride, divisor_override=1)


@_rule("adaptive_avg_pool2d", mean=True)
@_rule("adaptive_max_pool2d", mean=False)
def _adaptive_pool(
    on: Context, x: View, output_size: Any, return_indices: bool = False, *, mean: bool
) -> View:
    height, width = x.positions.shape[-2:]
    rows, columns = (wanted or side for wanted, side in zip(_each(output_size), (height, width), strict=True))
    if height % rows or width % columns:
        kind = layers.AdaptivePool if mean else layers.AdaptiveMaxPool
        return on.graph.through(kind((rows, columns)), _planes(on, x))
    return (_average_pool if mean else _max_pool)(on, x, (height // rows, width // columns))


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


def _in_one_row(
    rule: Rule, sizes: dict[str, int], on: Context, x: View, *arguments: Any, **named: Any
) -> View:
    """A pooling over one axis is one over an image of one row. `sizes` has that row's settings, in their order."""
    named |= zip(sizes, arguments, strict=False)
    named |= {
        key: (row, *_each(named[key], 1))
        for key, row in sizes.items()
        if named.get(key) not in (None, (), [])
    }
    rest = dict(
        zip(list(inspect.signature(rule).parameters)[2 + len(sizes) :], arguments[len(sizes) :], strict=False)
    )
    pooled = rule(on, replace(x, positions=x.positions.unsqueeze(-2)), **named, **rest)
    return replace(pooled, positions=pooled.positions.squeeze(-2))


_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0}
for _name, _sizes in {
    "avg": _WINDOW,
    "max": _WINDOW | {"dilation": 1},
    "adaptive_avg": {"output_size": 1},
    "adaptive_max": {"output_size": 1},
}.items():
    _rule(f"{_name}_pool1d")(partial(_in_one_row, RULES[getattr(F, f"{_name}_pool2d")], _sizes))


@_rule("softmax", log=False)
@_rule("log_softmax", log=True)
def _softmax(
    on: Context, x: View, dim: int | None = None, _stacklevel: int = 3, dtype: None = None, *, log: bool
) -> View:
    if dtype or (x.ndim != 2 if dim is None else dim % x.ndim != x.ndim - 1):
        raise NotUnderstood("runs over another axis than the last")
    return on.graph.through(layers.Softmax(log), on.graph.rows(x, min(on.graph.leading_axes(x), x.ndim - 1)))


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


def per_sample(on: Context, constant: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A constant that broadcasts against a batch, as one that broadcasts against a sample of `shape`."""
    own = constant.shape[max(0, constant.ndim - len(shape)) :]
    if constant.numel() != math.prod(own) or torch.broadcast_shapes(own, shape) != shape:
        raise NotUnderstood("uses a constant that differs between steps or samples, or enlarges its input")
    return constant if own == constant.shape else on.constants.derive(Tensor.reshape, constant, own)


def _affine(on: Context, x: View, role: str, constant: Tensor | float) -> View:
    """x with a constant as the `role` of an `Affine` layer: its scale or its shift."""
    rows = on.graph.rows(x)
    if isinstance(constant, Tensor):
        constant = per_sample(on, constant, on.graph.nodes[rows.node].shape)
    return on.graph.through(layers.Affine(**{role: constant}), rows)


@_rule("add add_ __add__ __radd__ __iadd__")
def _add(on: Context, x: Any, other: Any) -> View:
    x, other = (x, other) if isinstance(x, View) else (other, x)
    if isinstance(other, Tensor) and not (other.any() or on.constants.sources(other)):
        # A sum over time begins with zeros.
        return replace(
            x, positions=x.positions.expand(torch.broadcast_shapes(x.positions.shape, other.shape))
        )
    if not isinstance(other, View):
        return _affine(on, x, "shift", other) if isinstance(other, Tensor) or other else x
    graph, shape = on.graph, torch.broadcast_shapes(x.positions.shape, other.positions.shape)
    views = [replace(view, positions=view.positions.expand(shape)) for view in (x, other)]
    leading = max(map(graph.leading_axes, views))
    first, second = (graph.rows(view, leading) for view in views)
    if summed := _accumulated(graph, first, second) or _accumulated(graph, second, first):
        return graph.view(summed)
    numbers = _shared_numbers(graph, [first, second], "adds")
    return graph.view(Rows(graph.add(layers.Add(), first.node, second.node), numbers))


def _accumulated(graph: Builder, so_far: Rows, step: Rows) -> Rows | None:
    """`total += output` in a loop over time: the sum of a node's steps so far, and its next step."""
    node, steps, at = graph.nodes[so_far.node], graph.nodes[step.node].steps, step.numbers // graph.batch
    begins = so_far.node == step.node and at.max() == 1
    goes_on = (
        node.inputs == (step.node,) and isinstance(node.layer, Unread) and node.layer.reason == PARTIAL_SUM
    )
    if (
        not (begins or goes_on)
        or at.min() != at.max()
        or not torch.equal(so_far.numbers + graph.batch, step.numbers)
    ):
        return None
    if at.max() < steps - 1:
        return Rows(graph.add(Unread(PARTIAL_SUM), step.node), step.numbers)
    return Rows(graph.add(layers.Total(steps, mean=False), step.node), step.numbers % graph.batch)


@_rule("mul mul_ __mul__ __rmul__ __imul__")
def _multiply(on: Context, x: Any, other: Any) -> View:
    x, other = (x, other) if isinstance(x, View) else (other, x)
    _constants(other)
    return _affine(on, x, "scale", other)


@_rule("neg __neg__")
def _negate(on: Context, x: Any) -> Any:
    return _multiply(on, x, -1.0) if isinstance(x, View) else on.constants.derive(operator.neg, x)


@_rule("sub sub_ __sub__ __isub__")
def _subtract(on: Context, x: Any, other: Any) -> View:
    return _add(on, x, _negate(on, other))


@_rule("rsub __rsub__")
def _subtract_from(on: Context, x: Any, other: Any) -> View:
    return _subtract(on, other, x)


@_rule("div div_ __truediv__ __itruediv__")
def _divide(on: Context, x: View, other: Any) -> View:
    _constants(other)
    return _multiply(on, x, on.constants.derive(operator.truediv, 1, other))


@_rule("mean", kind="mean")
@_rule("sum", kind="sum")
@_rule("amax", kind="max")
def _reduce(
    on: Context, x: View, dim: Any = (), keepdim: bool = False, *, kind: str, axis: Any = None
) -> View:
    """Over time, over axes of a sample, or both."""
    graph, axes = on.graph, sorted(n % x.ndim for n in _each(dim if axis is None else axis, 1))
    rows, steps = graph.row_numbers(x), graph.nodes[x.node].steps

    def is_time(n: int) -> bool:
        if x.positions.shape[n] == 1:
            return steps == 1 and n < graph.leading_axes(x) and n != x.ndim - 1
        return bool(rows.diff(dim=n).any() or not x.positions.diff(dim=n).any())

    times = [n for n in axes if is_time(n)]
    if not axes or len(times) > 1:
        raise NotUnderstood("runs over other axes than time and those of a sample")
    if within := [n for n in axes if n not in times]:
        x = _reduce_within(on, x, within, kind, math.prod(x.positions.shape[n] for n in times))
    for time in times:
        first = replace(x, positions=x.positions.movedim(time, 0))
        found, length = graph.rows(first, max(graph.leading_axes(first), 2)), len(first.positions)
        if not graph.runs_in_time(found, 0):
            raise NotUnderstood(
                "runs over other axes than time and those of a sample, or over some steps only"
            )
        layer = layers.Peak(length) if kind == "max" else layers.Total(length, kind == "mean")
        x = graph.view(Rows(graph.add(layer, found.node), found.numbers[:1]))
        x = replace(x, positions=x.positions.movedim(0, time))
    return x if keepdim else replace(x, positions=x.positions.squeeze(axes))


def _reduce_within(on: Context, x: View, axes: list[int], kind: str, windows: int) -> View:
    """As a pooling whose window is a whole image."""
    kept = [1 if n in axes else size for n, size in enumerate(x.positions.shape)]
    positions = x.positions.movedim(axes, list(range(-len(axes), 0)))
    if x.ndim < 4 or axes != [x.ndim - 2, x.ndim - 1] or on.graph.leading_axes(x) > x.ndim - 3:
        leading = min(on.graph.leading_axes(replace(x, positions=positions)), x.ndim - len(axes))
        count = math.prod(x.positions.shape[n] for n in axes)
        positions = positions.reshape(*positions.shape[:leading], -1, 1, count)
    window = _each(positions.shape[-2:])
    pool: layers.Layer = layers.AveragePool(
        window, window, divisor=None if kind == "mean" else 1, windows=windows
    )
    pool = layers.MaxPool(window, window, (0, 0), (1, 1), False) if kind == "max" else pool
    pooled = on.graph.through(pool, on.graph.rows(replace(x, positions=positions), positions.ndim - 3))
    return replace(pooled, positions=pooled.positions.reshape(kept))


@_rule("max")
def _maximum(on: Context, x: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
    _constants(dim)
    values = _reduce(on, x, dim, keepdim, kind="max")
    places = on.graph.add(Unread("reads where a maximum lies; use its value"), values.node)
    return values, replace(values, node=places)
