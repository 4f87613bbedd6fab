"""The choices that bear on an audit's result."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from spikeproof.adapters.foreign.options import ForeignOptions
from spikeproof.errors import unknown
from spikeproof.records.settings import Settings, validate

DEFAULT_EPS = 8 / 255


class AuditOptions(Settings):
    """With `attacks` and no `level`, only those attacks run. With neither, the level is standard."""

    norm: str = "linf"
    level: str | None = None
    attacks: str | list[str] = Field(default_factory=list)
    gradient: str | None = None
    samples: int = Field(1000, ge=1, lt=1 << 63)
    seed: int = Field(0, ge=0)
    batch_size: int = Field(64, ge=1, le=1 << 31)
    draws: int | None = Field(None, ge=1, le=4096)
    minutes: float | None = Field(None, gt=0)


def split_options(options: Mapping[str, Any]) -> tuple[AuditOptions, ForeignOptions]:
    """The audit's own options, and those that say how to drive a user's model. None means the default."""
    for key in options:
        if key not in AuditOptions.model_fields and key not in ForeignOptions.model_fields:
            raise unknown("audit option", key, [*AuditOptions.model_fields, *ForeignOptions.model_fields])
    given = {key: value for key, value in options.items() if value is not None}
    own = {key: given.pop(key) for key in AuditOptions.model_fields if key in given}
    return validate(AuditOptions, own, "Audit options"), validate(ForeignOptions, given, "Audit options")
