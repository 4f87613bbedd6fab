"""Finding what a model's calls change in the model itself, and putting it back."""

from typing import Any

import torch
from torch import Tensor, nn

from spikeproof.nn.random import RandomLayer

_ABSENT = object()


class Snapshot:
    """The buffers and the plain attributes (tensors, numbers, lists of them) of every module."""

    def __init__(self, model: nn.Module) -> None:
        modules = [
            (name, module) for name, module in model.named_modules() if not isinstance(module, RandomLayer)
        ]
        holders = [(name, holder) for name, module in modules for holder in (vars(module), module._buffers)]
        self._saved = [(name, holder, _plain_copy(holder)) for name, holder in holders]
        self._changing: dict[str, tuple[dict[str, Any], str, Any]] = {}

    def changes(self) -> list[str]:
        """The names of what differs from the snapshot. From now on `rewind` restores those."""
        for name, holder, saved in self._saved:
            for key, value in holder.items():
                if _is_plain(value) and not _same(value, saved.get(key, _ABSENT)):
                    self._changing[f"{name}.{key}".lstrip(".")] = holder, key, saved.get(key, _ABSENT)
        return list(self._changing)

    def rewind(self) -> None:
        for holder, key, value in self._changing.values():
            if value is _ABSENT:
                holder.pop(key, None)
            else:
                holder[key] = _copy(value)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, Tensor | int | float)


def _plain_copy(holder: dict[str, Any]) -> dict[str, Any]:
    return {key: _copy(value) for key, value in holder.items() if _is_plain(value)}


def _copy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return value.detach().clone() if isinstance(value, Tensor) else value


def _same(a: Any, b: Any) -> bool:
    if type(a) in (list, tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.device == b.device and torch.equal(a, b)
    return a is b or a == b
