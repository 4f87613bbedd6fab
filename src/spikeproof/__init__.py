"""Train classifiers against adversarial inputs, and audit how much of the robustness is real.

The public interface is the command line and the names in `__all__` here and in `spikeproof.nn`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spikeproof import nn as nn
    from spikeproof.auditing.api import audit as audit
    from spikeproof.auditing.certify import certify as certify
    from spikeproof.auditing.result import load_audit as load_audit
    from spikeproof.data.sources import load_data as load_data
    from spikeproof.defenses.base import Defense as Defense
    from spikeproof.errors import InputError as InputError
    from spikeproof.hardening.adversary import Adversary as Adversary
    from spikeproof.hardening.api import harden as harden
    from spikeproof.hardening.bounds import Bounds as Bounds
    from spikeproof.models.catalog import build as build
    from spikeproof.reporting.api import report as report
    from spikeproof.runs.run import load as load
    from spikeproof.runs.to_sinabs import to_sinabs as to_sinabs
    from spikeproof.stressing.api import stress as stress
    from spikeproof.training.api import train as train

# Names load on first use, so that `spikeproof --help` does not import torch.
_HOMES = {
    "Adversary": "spikeproof.hardening.adversary",
    "Bounds": "spikeproof.hardening.bounds",
    "Defense": "spikeproof.defenses.base",
    "InputError": "spikeproof.errors",
    "audit": "spikeproof.auditing.api",
    "build": "spikeproof.models.catalog",
    "certify": "spikeproof.auditing.certify",
    "harden": "spikeproof.hardening.api",
    "load": "spikeproof.runs.run",
    "load_audit": "spikeproof.auditing.result",
    "load_data": "spikeproof.data.sources",
    "report": "spikeproof.reporting.api",
    "stress": "spikeproof.stressing.api",
    "to_sinabs": "spikeproof.runs.to_sinabs",
    "train": "spikeproof.training.api",
}


__all__ = sorted([*_HOMES, "nn"])


def _load(name: str) -> Any:
    if name == "nn":
        return import_module("spikeproof.nn")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'spikeproof' has no attribute {name!r}")


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return list(__all__)
