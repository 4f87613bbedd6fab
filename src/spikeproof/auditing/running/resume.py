"""Finished pieces of work, kept so that a killed audit goes on where it stopped.

An audit's course depends only on its pieces' results. Started again, it takes the same course, and reads
here each result that it already has.
"""

import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from spikeproof import progress
from spikeproof.attacks.spec import AttackSpec
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.running.worst_case import WorstInputs
from spikeproof.hashing import digest
from spikeproof.ranks import rank, ranks
from spikeproof.records.atomic import write_bytes

JOURNAL = "progress.safetensors"
LEAST_SECONDS_BETWEEN_SAVES = 2.0
# Saving takes at most this share of the time.
SAVING_SHARE = 0.02


def attack_key(spec: AttackSpec, threat: Threat, counts: bool, rows: Tensor) -> str:
    route, draws = [str(part) for part in spec.route], spec.draws or spec.default_draws
    return digest((spec.label, spec.stream, route, spec.source, spec.protocol, draws, threat, counts), rows)


def scoring_key(of: Threat | str, rows: Tensor) -> str:
    return digest(of, rows)


@dataclass
class Journal:
    """Without a `folder` nothing is stored."""

    folder: Path | None
    fingerprint: str
    pieces: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    resumed: WorstInputs | None = None
    # Pieces are cut for the number of ranks that began the audit, so that any number can finish it.
    shares: int = field(default_factory=ranks)
    batch_size: int = 0
    earlier_seconds: float = 0.0  # What the work that it was read with had taken.
    _due: float = 0.0

    @classmethod
    def read(cls, folder: Path | None, fingerprint: str) -> "Journal":
        """What `folder` holds of this audit. Another release takes another course, so its pieces are of no use."""
        metadata = {} if folder is None else _metadata(folder)
        if metadata and metadata.get("version") != version("spikeproof"):
            progress.say(f"Another release began the audit in {folder}, so it starts again.")
            metadata = {}
        if folder is None or metadata.get("fingerprint") != fingerprint:
            return cls(folder, fingerprint)
        stored = {name: tensor.clone() for name, tensor in load_file(folder / JOURNAL).items()}
        journal = cls(folder, fingerprint, shares=int(stored.pop("shares")), batch_size=batch_size_in(folder))
        journal.resumed = WorstInputs(stored.pop("worst"), stored.pop("danger"))
        journal.earlier_seconds = float(metadata.get("seconds", 0))
        for name, tensor in stored.items():
            key, _, entry = name.partition(".")
            journal.pieces.setdefault(key, {})[entry] = tensor
        return journal

    def save(self, worst: WorstInputs, seconds: float) -> None:
        started = time.monotonic()
        if self.folder is not None and rank() == 0:
            tensors = {
                f"{key}.{entry}": tensor.clone()
                for key, piece in self.pieces.items()
                for entry, tensor in piece.items()
            }
            tensors |= {
                "worst": worst.x.contiguous(),
                "danger": worst.danger,
                "shares": torch.tensor(self.shares),
            }
            metadata = {
                "version": version("spikeproof"),
                "fingerprint": self.fingerprint,
                "batch_size": str(self.batch_size),
                "seconds": str(seconds),
            }
            write_bytes(self.folder / JOURNAL, save(tensors, metadata))
        ended = time.monotonic()
        self._due = ended + max(LEAST_SECONDS_BETWEEN_SAVES, (ended - started) / SAVING_SHARE)

    def close(self) -> None:
        """Store nothing more."""
        self.folder = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._due


def fingerprint_in(folder: Path) -> str | None:
    """The fingerprint of the unfinished audit in `folder`, if it holds one."""
    return _metadata(folder).get("fingerprint")


def batch_size_in(folder: Path) -> int:
    """The batch size of the unfinished audit in `folder`, or 0 if that was not stored."""
    return int(_metadata(folder).get("batch_size", 0))


def _metadata(folder: Path) -> dict[str, str]:
    try:
        with safe_open(folder / JOURNAL, "pt") as stored:
            return stored.metadata() or {}
    except (OSError, SafetensorError):
        return {}
