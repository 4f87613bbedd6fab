"""The rules for arithmetic, and for sums and maxima over time or within a sample."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spikeproof.graph import layers
from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.tracing.calls.moves import shared_numbers
from spikeproof.graph.tracing.calls.table import Context, per_axis, require_constants, rule
from spikeproof.graph.tracing.views import Builder, Rows, Unread, View

PARTIAL_SUM = "sums over some of the steps; sum over all of them, in their order"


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


@rule("add add_ __add__ __radd__ __iadd__")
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
    numbers = shared_numbers(graph, [first, second], "adds")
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


@rule("mul mul_ __mul__ __rmul__ __imul__")
def _multiply(on: Context, x: Any, other: Any) -> View:
    x, other = (x, other) if isinstance(x, View) else (other, x)
    require_constants(other)
    return _affine(on, x, "scale", other)


@rule("neg __neg__")
def _negate(on: Context, x: Any) -> Any:
    return _multiply(on, x, -1.0) if isinstance(x, View) else on.constants.derive(operator.neg, x)


@rule("sub sub_ __sub__ __isub__")
def _subtract(on: Context, x: Any, other: Any) -> View:
    return _add(on, x, _negate(on, other))


@rule("rsub __rsub__")
def _subtract_from(on: Context, x: Any, other: Any) -> View:
    return _subtract(on, other, x)


@rule("div div_ __truediv__ __itruediv__")
def _divide(on: Context, x: View, other: Any) -> View:
    require_constants(other)
    return _multiply(on, x, on.constants.derive(operator.truediv, 1, other))


@rule("mean", kind="mean")
@rule("sum", kind="sum")
@rule("amax", kind="max")
def _reduce(
    on: Context, x: View, dim: Any = (), keepdim: bool = False, *, kind: str, axis: Any = None
) -> View:
    """Over time, over axes of a sample, or both."""
    graph, axes = on.graph, sorted(n % x.ndim for n in per_axis(dim if axis is None else axis, 1))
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
    window = per_axis(positions.shape[-2:])
    pool: layers.Layer = layers.AveragePool(
        window, window, divisor=None if kind == "mean" else 1, windows=windows
    )
    pool = layers.MaxPool(window, window, (0, 0), (1, 1), False) if kind == "max" else pool
    pooled = on.graph.through(pool, on.graph.rows(replace(x, positions=positions), positions.ndim - 3))
    return replace(pooled, positions=pooled.positions.reshape(kept))


@rule("max")
def _maximum(on: Context, x: View, dim: int, keepdim: bool = False) -> tuple[View, View]:
    require_constants(dim)
    values = _reduce(on, x, dim, keepdim, kind="max")
    places = on.graph.add(Unread("reads where a maximum lies; use its value"), values.node)
    return values, replace(values, node=places)
