"""Refusing a model that cannot be handled as a `torch.nn.Module`."""

import inspect
from collections.abc import Hashable
from typing import Any

from torch import nn

from spikeproof.errors import InputError

# The methods that spikeproof calls, each with arguments that it calls them with.
CALLS: dict[str, list[tuple[Any, ...]]] = {
    "train": [(), (False,)],
    "to": [("cpu",)],
    "load_state_dict": [({},)],
    "get_submodule": [("",)],
    **{name: [()] for name in ("eval", "state_dict")},
    **{f"register_forward{when}_hook": [(None,)] for when in ("", "_pre")},
    **{
        prefix + name: [()]
        for name in ("modules", "children", "parameters", "buffers")
        for prefix in ("", "named_")
    },
}


def require_module(model: Any) -> None:
    """A class may give one of a module's names a meaning of its own, as in `def train(self, loader)`."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Expected a torch.nn.Module.")
    waiting, met = [model], set()
    while waiting:
        if id(module := waiting.pop()) in met:
            continue
        met.add(id(module))
        if not isinstance(module, Hashable):
            raise InputError(
                f"{type(module).__name__} defines __eq__ and no __hash__. For a dataclass, set eq=False."
            )
        waiting += [child for child in module._modules.values() if child is not None]
        if type(module).__module__.startswith("torch.") and not vars(module).keys() & CALLS.keys():
            continue
        for name in (name for name in CALLS if _is_redefined(module, name)):
            # PyTorch itself calls only these on a module's parts.
            if module is model or name in (
                "train",
                "children",
                "named_children",
                "named_modules",
                "state_dict",
            ):
                raise InputError(
                    f"{type(module).__name__}.{name} is not the method of torch.nn.Module of that name, which "
                    f"spikeproof needs. Rename it, or give a subclass with `{name} = torch.nn.Module.{name}`."
                )
    try:
        repr(model)  # It is part of what a stored audit knows its model by.
    except Exception as error:
        raise InputError(
            f"The model cannot be printed: {error!r}. Mend its __repr__ or extra_repr."
        ) from None
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise InputError(
            "The model was built under inference_mode, which rules out gradients. Build it outside."
        )


def _is_redefined(module: nn.Module, name: str) -> bool:
    method, usual = getattr(module, name), getattr(nn.Module, name)
    if getattr(method, "__func__", None) is usual:
        return False
    try:
        signature = inspect.signature(method)
        for arguments in CALLS[name]:
            signature.bind(*arguments)
        if name == "train":  # One that takes a number of epochs would bind too.
            first = next(iter(signature.parameters.values()))
            return not (isinstance(first.default, bool) or first.kind == first.VAR_POSITIONAL)
        if name == "eval":
            return any(
                each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
                for each in signature.parameters.values()
            )
        if name.endswith(("modules", "children", "parameters", "buffers")):
            ours, theirs = list(usual(module)), list(method())
            return not {type(item) for item in theirs} <= {type(item) for item in ours}
    except (TypeError, ValueError):
        return True
    return False
