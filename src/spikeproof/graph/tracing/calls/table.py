"""The table of rules, and the functions that need none."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from spikeproof.graph.layers import NotUnderstood
from spikeproof.graph.tracing.constants import Constants
from spikeproof.graph.tracing.views import Builder, View


class Context(Protocol):
    graph: Builder
    constants: Constants


Rule = Callable[..., Any]
RULES: dict[Any, Rule] = {}


def functions(names: str) -> list[Any]:
    """Each name as a function of torch, of torch.nn.functional and as a method, where it is one."""
    found = (getattr(home, name, None) for name in names.split() for home in (torch, F, Tensor))
    return [function for function in found if callable(function)]


def rule(names: str, **fixed: Any) -> Callable[[Rule], Rule]:
    def register(given: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions(names), partial(given, **fixed)))
        return given

    return register


# These tell a tensor's layout, and nothing of its values.
_ATTRIBUTES = (
    "shape ndim dtype device layout is_cpu is_cuda is_mps is_sparse requires_grad grad_fn is_leaf _version"
)
QUERIES = {
    *functions(
        "size dim ndimension numel nelement stride is_contiguous is_floating_point get_device __len__"
    ),
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
}
# These take their values from the first argument, and only a type, a device or a shape from the others.
BORROWING_LAYOUT = set(functions("to type_as expand_as view_as reshape_as"))
# These take only that from the first.
LIKE = set(
    functions("zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_tensor")
)
_STEPS = set(functions("gt ge lt le __gt__ __ge__ __lt__ __le__ heaviside sign floor round"))


def unknown_function(function: Any) -> NotUnderstood:
    if function in _STEPS:
        return NotUnderstood(
            "has no rule, and looks like a hand-made neuron; there are bounds for spikeproof.nn.LIF and for the usual "
            "neurons of snnTorch, SpikingJelly, Norse and Sinabs"
        )
    return NotUnderstood("has no rule")


def require_constants(*values: Any) -> None:
    if any(isinstance(value, View) for value in values):
        raise NotUnderstood("takes a weight or a setting that depends on the input")


def per_axis(value: int | Sequence[int], axes: int = 2) -> Any:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values
