"""The rules for the functions behind PyTorch's layers: weights, pooling and activations."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spikeproof.graph import layers
from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.tracing.calls.table import (
    RULES,
    Context,
    Rule,
    per_axis,
    require_constants,
    rule,
)
from spikeproof.graph.tracing.views import Rows, View


@rule("conv1d conv2d")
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
    require_constants(weight, bias)
    axes = weight.ndim - 2
    padding = padding if isinstance(padding, str) else per_axis(padding, axes)
    layer = layers.Conv(weight, bias, per_axis(stride, axes), padding, per_axis(dilation, axes), groups)
    return on.graph.through(layer, on.graph.rows(x, x.ndim - axes - 1))


@rule("conv_transpose1d conv_transpose2d")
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
    require_constants(weight, bias)
    axes = weight.ndim - 2
    stride, padding, output_padding, dilation = (
        per_axis(n, axes) for n in (stride, padding, output_padding, dilation)
    )
    layer = layers.TransposedConv(weight, bias, stride, padding, output_padding, groups, dilation)
    return on.graph.through(layer, on.graph.rows(x, x.ndim - axes - 1))


@rule("matmul __matmul__ mm")
def _product(on: Context, x: View, other: Tensor) -> View:
    require_constants(other)
    if other.ndim != 2:
        raise NotUnderstood("multiplies by something other than a matrix")
    return _linear(on, x, on.constants.derive(Tensor.t, other))


@rule("linear")
def _linear(on: Context, x: View, weight: Tensor, bias: Tensor | None = None) -> View:
    require_constants(weight, bias)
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
    require_constants(running_mean, running_var, weight, bias)
    if training:
        raise NotUnderstood("normalizes by the batch, so a sample's result depends on the others")
    return on.graph.through(
        layers.BatchNorm(running_mean, running_var, weight, bias, eps), on.graph.rows(x, 1)
    )


RULES[F.batch_norm] = _batch_norm


def _planes(on: Context, x: View) -> Rows:
    return on.graph.rows(x, x.ndim - 3)


@rule("avg_pool2d")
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
    window = per_axis(kernel_size), per_axis(stride or kernel_size), per_axis(padding)
    layer = layers.AveragePool(*window, ceil_mode, count_include_pad, divisor_override)
    return on.graph.through(layer, _planes(on, x))


@rule("lp_pool2d")
def _sum_pool(
    on: Context, x: View, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> View:
    """Sinabs' `SumPool2d`, which multiplies each window's mean by its size."""
    if norm_type != 1 or ceil_mode:
        raise NotUnderstood("is no plain sum; use norm_type 1 without ceil_mode")
    return _average_pool(on, x, kernel_size, stride, divisor_override=1)


@rule("adaptive_avg_pool2d", mean=True)
@rule("adaptive_max_pool2d", mean=False)
def _adaptive_pool(
    on: Context, x: View, output_size: Any, return_indices: bool = False, *, mean: bool
) -> View:
    height, width = x.positions.shape[-2:]
    rows, columns = (
        wanted or side for wanted, side in zip(per_axis(output_size), (height, width), strict=True)
    )
    if height % rows or width % columns:
        kind = layers.AdaptivePool if mean else layers.AdaptiveMaxPool
        return on.graph.through(kind((rows, columns)), _planes(on, x))
    return (_average_pool if mean else _max_pool)(on, x, (height // rows, width // columns))


@rule("max_pool2d")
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
    window = per_axis(kernel_size), per_axis(stride or kernel_size), per_axis(padding), per_axis(dilation)
    return on.graph.through(layers.MaxPool(*window, ceil_mode), _planes(on, x))


def _in_one_row(
    pooling: Rule, sizes: dict[str, int], on: Context, x: View, *arguments: Any, **named: Any
) -> View:
    """A pooling over one axis is one over an image of one row. `sizes` has that row's settings, in their order."""

    def with_row(key: str, size: Any) -> Any:
        return (sizes[key], *per_axis(size, 1)) if key in sizes and size not in (None, (), []) else size

    given = *map(with_row, sizes, arguments), *arguments[len(sizes) :]
    named = {key: with_row(key, size) for key, size in named.items()}
    pooled = pooling(on, replace(x, positions=x.positions.unsqueeze(-2)), *given, **named)
    return replace(pooled, positions=pooled.positions.squeeze(-2))


_WINDOW = {"kernel_size": 1, "stride": 1, "padding": 0}
for _name, _sizes in {
    "avg": _WINDOW,
    "max": _WINDOW | {"dilation": 1},
    "adaptive_avg": {"output_size": 1},
    "adaptive_max": {"output_size": 1},
}.items():
    rule(f"{_name}_pool1d")(partial(_in_one_row, RULES[getattr(F, f"{_name}_pool2d")], _sizes))


@rule("softmax", log=False)
@rule("log_softmax", log=True)
def _softmax(
    on: Context, x: View, dim: int | None = None, _stacklevel: int = 3, dtype: None = None, *, log: bool
) -> View:
    if dtype or (x.ndim != 2 if dim is None else dim % x.ndim != x.ndim - 1):
        raise NotUnderstood("runs over another axis than the last")
    return on.graph.through(layers.Softmax(log), on.graph.rows(x, min(on.graph.leading_axes(x), x.ndim - 1)))


@rule("clamp clamp_ clip")
def _clamp(on: Context, x: View, min: float | None = None, max: float | None = None) -> View:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise NotUnderstood("has limits that are not two rising numbers")
    return on.graph.through(layers.Clip(float(low), float(high)), on.graph.rows(x))


@rule("relu relu_", min_val=0.0, max_val=math.inf)
@rule("relu6", min_val=0.0, max_val=6.0)
@rule("hardtanh hardtanh_")
def _hardtanh(
    on: Context, x: View, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> View:
    return _clamp(on, x, min_val, max_val)
