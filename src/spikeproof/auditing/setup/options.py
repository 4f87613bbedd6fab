"""The choices that bear on an audit's result."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from spikeproof.adapters.driving import split_flags
from spikeproof.data.options import DataOptions
from spikeproof.errors import unknown
from spikeproof.records.flags import ABOUT_THE_DATA, Driving
from spikeproof.records.settings import Settings, validate


class AuditOptions(Settings):
    """With `attacks` and no `level`, only those attacks run. With neither, the level is standard."""

    norm: str = "linf"
    asynchronous: bool = False
    level: str | None = None
    attacks: str | list[str] = Field(default_factory=list)
    gradient: str | None = None
    samples: int = Field(1000, ge=1, lt=1 << 63)
    seed: int = Field(0, ge=0)
    batch_size: int = Field(64, ge=1, le=1 << 31)
    draws: int | None = Field(None, ge=1, le=4096)
    minutes: float | None = Field(None, gt=0)


def split_options(options: Mapping[str, Any]) -> tuple[AuditOptions, Driving, DataOptions]:
    """The audit's own options, and the flags about the model and about the data. None means the default."""
    known = [*AuditOptions.model_fields, *Driving.model_fields, *ABOUT_THE_DATA]
    for key in (key for key in options if key not in known):
        raise unknown("audit option", key, known)
    given = {key: value for key, value in options.items() if value is not None}
    own = {key: given.pop(key) for key in AuditOptions.model_fields if key in given}
    if own.get("asynchronous"):
        own.setdefault("norm", "shift")
    reading, driving = split_flags(given)
    return validate(AuditOptions, own, "Audit options"), driving, reading
