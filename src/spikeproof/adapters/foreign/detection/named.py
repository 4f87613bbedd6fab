"""Step functions that the user names with `--spike`."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import nn

from spikeproof.adapters.foreign.intercept import divert, replaced
from spikeproof.errors import InputError

# A table of names, the entry in it, and how to get the callable that the entry stands for.
Binding = tuple[dict[str, Any], str, Callable]


def find_named(model: nn.Module, names: Sequence[str]) -> dict[str, list[Binding]]:
    """Each name is a submodule, a class of modules, or a function, method or `Function` in the model's code."""
    known: dict[str, list[Binding]] = {}
    for name, binding in _bindings(model) if names else ():
        if not any(binding[0] is table and binding[1] == entry for table, entry, _ in known.get(name, ())):
            known.setdefault(name, []).append(binding)
    for name in names:
        if name not in known:
            hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, known, n=1))
            raise InputError(
                f"--spike {name} is no submodule or class of the model, nor a function in the files that define "
                f"it.{hint}"
            )
    return {name: known[name] for name in names}


@contextmanager
def diverting(named: dict[str, list[Binding]]) -> Iterator[None]:
    """Calls of the named steps go to the watcher."""
    with ExitStack() as undo:
        for name, bindings in named.items():
            for table, entry, function in bindings:
                diverted: Any = partial(divert, name, function)
                if isinstance(owner := table.get(entry), type):
                    diverted = type(entry, (owner,), {"apply": staticmethod(diverted)})
                undo.enter_context(replaced(table, entry, diverted))
        yield


def check_found(names: Sequence[str], found: Collection[str]) -> None:
    for name in (name for name in names if name not in found):
        raise InputError(
            f"--spike {name} was never called with a membrane that depends on the input, to give spikes of the "
            "same shape. Name the step itself: the function or module that takes the membrane and returns spikes."
        )


def _bindings(model: nn.Module) -> Iterator[tuple[str, Binding]]:
    for path, module in model.named_modules():
        for name in (path, getattr(module, "original_name", type(module).__name__)):
            yield name, (vars(module), "forward", module.forward)
        if type(module).__module__.startswith("torch."):
            continue
        for entry, value in vars(type(module)).items():
            if entry != "forward" and entry[:2] != "__" and isinstance(value, staticmethod | type(_bindings)):
                yield entry, (vars(module), entry, getattr(module, entry))
        yield from _functions(vars(module))
        yield from _functions(getattr(inspect.unwrap(type(module).forward), "__globals__", {}))


def _functions(table: dict[str, Any]) -> Iterator[tuple[str, Binding]]:
    for entry, value in list(table.items()):
        owner = value if isinstance(value, type) else getattr(value, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            names, function = {entry, owner.__name__}, owner.apply
        elif inspect.isfunction(value) or isinstance(value, partial | torch.jit.ScriptFunction):
            names, function = (
                {entry, getattr(value, "name", None) or getattr(value, "__name__", entry)},
                value,
            )
        else:
            continue
        for name in sorted(names):
            yield name, (table, entry, function)
