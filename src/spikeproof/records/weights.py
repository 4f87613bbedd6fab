"""Reading and writing weights. No pickle is ever executed."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from spikeproof.errors import InputError
from spikeproof.records.atomic import write_bytes
from spikeproof.records.run import FORMAT
from spikeproof.records.text import check_format


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    # Copies, because safetensors refuses tensors that share memory, as tied weights do.
    plain = {
        k: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for k, t in tensors.items()
    }
    write_bytes(
        path,
        save(plain, {"format": "pt", "spikeproof_format": str(FORMAT), **metadata} if metadata else None),
    )


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of a safetensors file."""
    try:
        with safe_open(path, "pt") as stored:
            names, metadata = stored.keys(), stored.metadata() or {}
            check_format(int(metadata.get("spikeproof_format", FORMAT)), FORMAT, path)
            return {name: stored.get_tensor(name).clone() for name in names}, metadata
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it from a copy, or train again.") from None


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], where: object, optional: Iterable[str] = ()
) -> None:
    """Load `weights`, or list every kind of mismatch. The `optional` keys of the model may be absent."""
    expected, optional = model.state_dict(), set(optional)
    faults = {
        "missing": [key for key in expected if key not in weights and key not in optional],
        "unexpected": [key for key in weights if key not in expected],
        "of another shape": [
            f"{key} ({list(tensor.shape)} for {list(expected[key].shape)})"
            for key, tensor in weights.items()
            if key in expected and tensor.shape != expected[key].shape
        ],
    }
    if listed := [f"{len(keys)} {fault}: {_first_few(keys)}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"The weights in {where} do not fit this model. Keys: {'; '.join(listed)}. "
            "Use the model, width, copies, defenses and kind of data that they were trained with."
        )
    model.load_state_dict(weights, strict=False)


def _first_few(keys: list[str]) -> str:
    return ", ".join(keys[:6]) + (", ..." if len(keys) > 6 else "")
