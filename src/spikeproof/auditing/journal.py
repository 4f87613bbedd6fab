"""Finished pieces of work, kept so that a killed audit goes on where it stopped.

An audit's course depends only on its pieces' results. Started again, it takes the same course, and reads
here each result that it already has.
"""

import time
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from spikeproof.devices import rank, ranks
from spikeproof.records.atomic import write_bytes
from spikeproof.training.ranks import on_first_rank

FORMAT = 1
JOURNAL = "progress.safetensors"
LEAST_SECONDS_BETWEEN_SAVES = 2.0
# Saving takes at most this share of the time.
SAVING_SHARE = 0.02

Piece = dict[str, Tensor]


class Journal:
    """`worst` holds the worst input so far for each sample. Without a folder nothing is stored."""

    def __init__(self, x: Tensor, folder: Path | None = None, fingerprint: str = "") -> None:
        self._path, self._fingerprint = folder and folder / JOURNAL, fingerprint
        stored = on_first_rank(lambda: _read(folder, fingerprint))
        self.worst = stored.pop("worst", x).clone()
        # Pieces are cut for the number of ranks that began the audit, so that any number can finish it.
        self.shares = int(stored.pop("shares", ranks()))
        self.pieces: dict[str, Piece] = {}
        for name, tensor in stored.items():
            key, _, field = name.partition(".")
            self.pieces.setdefault(key, {})[field] = tensor.clone()
        self.save()

    def save(self) -> None:
        started = time.monotonic()
        if self._path is not None and rank() == 0:
            tensors = {
                f"{key}.{field}": tensor.clone()
                for key, piece in self.pieces.items()
                for field, tensor in piece.items()
            }
            metadata = {"format": str(FORMAT), "fingerprint": self._fingerprint}
            tensors |= {"worst": self.worst.contiguous(), "shares": torch.tensor(self.shares)}
            write_bytes(self._path, save(tensors, metadata))
        ended = time.monotonic()
        self._due = ended + max(LEAST_SECONDS_BETWEEN_SAVES, (ended - started) / SAVING_SHARE)

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()


def _read(folder: Path | None, fingerprint: str) -> dict[str, Tensor]:
    return load_file(folder / JOURNAL) if folder and fingerprint_in(folder) == fingerprint else {}


def fingerprint_in(folder: Path) -> str | None:
    """The fingerprint of the unfinished audit in `folder`. A damaged journal counts as none."""
    try:
        with safe_open(folder / JOURNAL, "pt") as stored:
            metadata = stored.metadata() or {}
    except (OSError, SafetensorError):
        return None
    return metadata.get("fingerprint") if metadata.get("format") == str(FORMAT) else None
