"""Finished pieces of work, kept so that a killed audit goes on where it stopped.

An audit's course depends only on its pieces' results. Started again, it takes the same course, and reads
here each result that it already has.
"""

import time
from collections import namedtuple
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from spikeproof.attacks.spec import AttackSpec
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.running.worker import Piece
from spikeproof.auditing.running.worst_case import WorstInputs
from spikeproof.auditing.setup.case import stored_threat
from spikeproof.hashing import digest
from spikeproof.ranks import rank, ranks
from spikeproof.records.atomic import write_bytes

FORMAT = 1
JOURNAL = "progress.safetensors"
LEAST_SECONDS_BETWEEN_SAVES = 2.0
# Saving takes at most this share of the time.
SAVING_SHARE = 0.02

# Its printed form is part of every stored key, so it must stay as it is whatever becomes of `Route`.
_StoredRoute = namedtuple("Route", "gradient straight_through detach_reset")  # type: ignore[name-match]


def attack_key(spec: AttackSpec, threat: Threat, counts: bool, rows: Tensor) -> str:
    gradient, straight_through, detach_reset = spec.route
    route = _StoredRoute(gradient and str(gradient), straight_through, detach_reset)
    draws = spec.draws or spec.default_draws
    return digest((spec.label, route, spec.source, spec.protocol, draws, stored_threat(threat), counts), rows)


def scoring_key(of: Threat | str, rows: Tensor) -> str:
    return digest(stored_threat(of) if isinstance(of, Threat) else of, rows)


@dataclass
class Journal:
    """Without a `folder` nothing is stored."""

    folder: Path | None
    fingerprint: str
    pieces: dict[str, Piece] = field(default_factory=dict)
    resumed: WorstInputs | None = None
    # Pieces are cut for the number of ranks that began the audit, so that any number can finish it.
    shares: int = field(default_factory=ranks)
    batch_size: int = 0
    _due: float = 0.0

    @classmethod
    def read(cls, folder: Path | None, fingerprint: str) -> "Journal":
        """What `folder` holds of this audit. Where the inputs' danger was not stored, it is NaN."""
        if folder is None or fingerprint_in(folder) != fingerprint:
            return cls(folder, fingerprint)
        stored = {name: tensor.clone() for name, tensor in load_file(folder / JOURNAL).items()}
        worst = stored.pop("worst")
        journal = cls(folder, fingerprint, shares=int(stored.pop("shares")))
        journal.resumed = WorstInputs(worst, stored.pop("danger", torch.full((len(worst),), torch.nan)))
        for name, tensor in stored.items():
            key, _, entry = name.partition(".")
            journal.pieces.setdefault(key, {})[entry] = tensor
        return journal

    def save(self, worst: WorstInputs) -> None:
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
                "format": str(FORMAT),
                "fingerprint": self.fingerprint,
                "batch_size": str(self.batch_size),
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
            metadata = stored.metadata() or {}
    except (OSError, SafetensorError):
        return {}
    return metadata if metadata.get("format") == str(FORMAT) else {}
