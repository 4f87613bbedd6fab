"""The rules for functions that only move entries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from spikeproof.graph import layers
from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.tracing.calls.table import RULES, Context, functions, require_constants, rule
from spikeproof.graph.tracing.views import Builder, Rows, View


def _rearrange(function: Callable[..., Any], _: Context, x: View, *arguments: Any, **named: Any) -> Any:
    require_constants(x.positions, *tree_leaves((arguments, named)))
    return tree_map(
        lambda positions: replace(x, positions=positions), function(x.positions, *arguments, **named)
    )


_MOVES = (
    "reshape flatten unflatten permute transpose t swapaxes movedim moveaxis squeeze unsqueeze expand repeat"
)
for _function in functions(
    f"{_MOVES} tile repeat_interleave narrow select __getitem__ unbind split chunk flip"
):
    RULES[_function] = partial(_rearrange, _function)
RULES[Tensor.view] = RULES[Tensor.reshape]


@rule("__setitem__")
def _write(_: Context, x: View | Tensor, index: Any, value: Any) -> View:
    """A record of the steps that is filled in one by one."""
    require_constants(*tree_leaves(index))
    positions = x.positions.clone() if isinstance(x, View) else torch.where(x == 0, -1, -2)
    if not isinstance(value, View) or (isinstance(x, View) and x.node != value.node):
        raise NotUnderstood(
            "writes the outputs of different layers into one tensor; join them with torch.cat"
        )
    positions[index] = value.positions
    return replace(value, positions=positions)


@rule("interpolate")
def _enlarge(
    _: Context, x: View, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **named: Any
) -> View:
    if not mode.startswith("nearest"):
        raise NotUnderstood(f"has the mode {mode}; use nearest")
    return replace(x, positions=F.interpolate(x.positions.double(), size, scale_factor, mode, **named).long())


@rule("expand_as", method=Tensor.expand)
@rule("view_as reshape_as", method=Tensor.reshape)
def _like(_: Context, x: View, other: View | Tensor, *, method: Callable[..., Tensor]) -> View:
    return replace(
        x, positions=method(x.positions, (other.positions if isinstance(other, View) else other).shape)
    )


@rule("cat concat concatenate")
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
    return graph.view(Rows(node, shared_numbers(graph, parts, "joins")))


@rule("stack")
def _stack(on: Context, tensors: Sequence[Any], dim: int = 0) -> View:
    parts = [replace(t, positions=t.positions.unsqueeze(dim)) if isinstance(t, View) else t for t in tensors]
    return _join(on, parts, dim)


def shared_numbers(graph: Builder, parts: Sequence[Rows], verb: str) -> Tensor:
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


@rule("pad")
def _pad(_: Context, x: View, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> View:
    if value:
        raise NotUnderstood("pads with another value than zero")
    return replace(x, positions=F.pad(x.positions.double() + 1, pad, mode).long() - 1)


@rule("clone contiguous detach to type_as float double")
def _copy(_: Context, x: View, *arguments: Any, **named: Any) -> View:
    return x


@rule("dropout dropout1d dropout2d dropout3d")
def _dropout(_: Context, x: View, p: float = 0.5, training: bool = True, inplace: bool = False) -> View:
    if training and p:
        raise NotUnderstood("stays random in eval mode")
    return x
