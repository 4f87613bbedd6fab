"""The hardened weights, in a file that the user's own code loads as it did their checkpoint."""

import io
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.loading import weights_for
from spikeproof.records.torch_files import Checkpoint

_DROPPED = object()


class Rewritten(NamedTuple):
    content: bytes
    left_out: list[str]  # The keys of what would be out of date, or needs pickled code.


def rewritten(model: nn.Module, original: Path | None, key: str | None) -> Rewritten:
    """The model's weights under the keys that they have in `original`, or else as its state dict.

    Numbers and text stay. Tensors that lie apart from the weights do not: an optimizer's state or an average of the
    old weights would load without an error, and undo the hardening.
    """
    weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    stored, left_out = weights, list[str]()
    if original is not None:
        checkpoint = Checkpoint(original)
        new = {id(old): weights[name] for name, old in weights_for(model, checkpoint, key)[1].items()}
        stored = _replaced(checkpoint.stored, new, "", left_out)
    torch.save(stored, buffer := io.BytesIO())
    return Rewritten(buffer.getvalue(), left_out)


def _replaced(stored: Any, new: dict[int, Tensor], place: str, left_out: list[str]) -> Any:
    if not _holds(stored, new):
        if _is_plain(stored):
            return stored
        left_out.append(place.strip("."))
        return _DROPPED
    entries = _entries(stored)
    if all(
        isinstance(entry, Tensor) for entry in entries.values()
    ):  # Strict loading needs all of a state dict.
        kept = {name: new.get(id(tensor), tensor) for name, tensor in entries.items()}
    else:
        kept = {name: _replaced(entry, new, f"{place}.{name}", left_out) for name, entry in entries.items()}
    if isinstance(stored, Mapping):
        table = OrderedDict((name, entry) for name, entry in kept.items() if entry is not _DROPPED)
        vars(table).update(getattr(stored, "__dict__", {}))  # PyTorch keeps its layers' versions there.
        return table
    return type(stored)(None if entry is _DROPPED else entry for entry in kept.values())


def _entries(stored: Any) -> dict[Any, Any]:
    if isinstance(stored, list | tuple):
        return dict(enumerate(stored))
    return dict(stored) if isinstance(stored, Mapping) else {}


def _holds(stored: Any, new: dict[int, Tensor]) -> bool:
    return any(id(entry) in new or _holds(entry, new) for entry in _entries(stored).values())


def _is_plain(stored: Any) -> bool:
    if isinstance(stored, Mapping | list | tuple):
        return all(map(_is_plain, _entries(stored).values()))
    return isinstance(stored, int | float | str | bytes | None) or (
        isinstance(stored, Tensor) and not stored.ndim
    )
