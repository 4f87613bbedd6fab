"""Short digests that tell data, models and code apart. Stored work is known by them, so none may change."""

import hashlib
import re
from pathlib import Path

import numpy as np
from torch import Tensor, nn


def digest(*parts: object) -> str:
    """16 hexadecimal digits that depend on every part: for an array, on its shape, type and values."""
    state = hashlib.sha256()
    for part in parts:
        part = part.cpu().numpy() if isinstance(part, Tensor) else part
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(ascii(part).encode())
    return state.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_hash(model: nn.Module) -> str:
    """Of the weights, the layers' classes, and the settings that layers print which are not PyTorch's.

    What PyTorch prints for its own layers differs between its versions.
    """
    layers = []
    for name, layer in model.named_modules():
        of_pytorch = type(layer).extra_repr.__module__.startswith("torch.")
        layers.append((name, type(layer).__name__, "" if of_pytorch else layer.extra_repr()))
    return _described_hash(model, repr(layers))


def printed_hash(model: nn.Module) -> str:
    """What the audits of spikeproof 0.1.0 know their model by."""
    return _described_hash(model, repr(model))


def _described_hash(model: nn.Module, description: str) -> str:
    tensors = {key: value for key, value in model.state_dict().items() if isinstance(value, Tensor)}
    weights = [digest(key, value.detach().to_dense().cpu().double()) for key, value in tensors.items()]
    # A function in a layer prints its memory address, which differs between runs.
    return digest(re.sub(r"0x[0-9a-f]+", "", description), weights)


def code_hash(reference: str) -> str:
    """A hash of the file that `file.py:name` names. It is empty for any other reference."""
    path = Path(reference.rpartition(":")[0])
    return digest(path.read_bytes()) if path.suffix == ".py" and path.is_file() else ""
