"""The time loop for a model that takes one step per call, with the state that it returns passed back."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.calling.outputs import items_of, pick_output
from spikeproof.errors import InputError


class StepLoop:
    """Calls `output, *state = model(input, *state)`, as PyTorch, Norse and snnTorch have it.

    An item goes back to the parameter that has its name, and otherwise to the one in its place.
    """

    def __init__(self, model: nn.Module, output: int | str | None) -> None:
        self._model, self._output = model, output
        parameters = state_parameters(model)
        self._names = [parameter.name for parameter in parameters]
        self._spread = any(parameter.kind == Parameter.VAR_POSITIONAL for parameter in parameters)
        self._start = {
            p.name: None for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL
        }
        self._returned_names = _returned_names(model) if parameters else []
        self.passed_back: list[str] = []

    def __call__(self, steps: list[Tensor]) -> Tensor:
        """One input [N, ...] for each step -> [T, N, ...]."""
        outputs, state = [], self._start
        for step in steps:
            returned = self._model(step, *state.values()) if self._spread else self._model(step, **state)
            items = items_of(returned)
            keys = self._state_keys(returned, items) if self._names and len(items) > 1 else {}
            rest = [item for key, item in items.items() if key not in keys.values()]
            alone = keys and len(rest) == 1 and self._output is None
            outputs.append(pick_output(rest[0] if alone else returned, self._output))
            state = self._start | {name: items[key] for name, key in keys.items()}
            self.passed_back = list(keys)
        return torch.stack(outputs)

    def _state_keys(self, returned: Any, items: dict[str, Any]) -> dict[str, str]:
        """For each parameter that takes state, the key of its item."""
        names, keys = self._names, list(items)
        if self._spread:
            return {f"item {key}": key for key in keys[1:]}
        plain = keys[0] == "0" and len(self._returned_names) == len(keys)
        labels = dict(zip(self._returned_names if plain else keys, keys, strict=True))
        named = {name: labels[name] for name in names if name in labels}
        if named and len(named) >= min(len(names), len(keys) - 1):
            return named
        if "state" in names and len(names) != len(keys) - 1:
            return {"state": keys[-1]}
        # The first item is no state if it is the output, or if it is the spikes beside a membrane that is.
        first, in_order = items[keys[0]], not isinstance(returned, Mapping) and len(names) == len(keys) - 1
        if in_order and (
            str(self._output) in ("None", "0", keys[0])
            or names == ["state"]
            or (isinstance(first, Tensor) and torch.equal(first, first.round()))
        ):
            return dict(zip(names, keys[1:], strict=True))
        raise InputError(
            f"The model returns {len(keys)} items and its forward() takes {', '.join(names)} beside the input, "
            "but it is unclear which to pass back at the next step. Return each state under the name of its "
            "parameter, as in `return logits, mem`, or give the model a time loop of its own."
        )


def state_parameters(model: nn.Module) -> list[Parameter]:
    """The parameters of `forward` after the input that could take state: those that start as nothing."""
    if isinstance(model, torch.jit.ScriptModule):
        arguments = model.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        listed = [Parameter(a.name, Parameter.KEYWORD_ONLY, default=a.default_value) for a in arguments]
    else:
        listed = list(inspect.signature(model.forward).parameters.values())
    return [p for p in listed[1:] if p.kind != p.VAR_KEYWORD and (p.name == "state" or _is_blank(p.default))]


def _is_blank(default: Any) -> bool:
    if isinstance(default, tuple):
        return all(map(_is_blank, default))
    return default is None or default is Parameter.empty or (type(default) in (int, float) and default == 0)


def _returned_names(model: nn.Module) -> list[str]:
    """The expressions in the `return a, b` that ends `forward`. There are none without its source."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(model.forward))).body[0]
        return [ast.unparse(item) for item in function.body[-1].value.elts]
    except (OSError, TypeError, SyntaxError, AttributeError):
        return []
