"""What `spikeproof.audit` and `spikeproof.stress` return, as a report and a notebook see it."""

from pathlib import Path
from typing import Any, Generic, TypeVar

from spikeproof.records.audit import Adversarial, AuditRecord
from spikeproof.records.stress import StressRecord

Record = TypeVar("Record", bound=AuditRecord | StressRecord)


class Result(Generic[Record]):
    """Every key of the `record` is an attribute. `folder` is where the result was last saved."""

    def __init__(self, record: Record, arrays: Adversarial | None = None) -> None:
        self.record, self.arrays = record, arrays
        self.folder: Path | None = None

    def __getattr__(self, key: str) -> Any:
        if key == "record" or key not in type(self.record).model_fields:
            raise AttributeError(f"{type(self).__name__} has no {key!r}.")
        return getattr(self.record, key)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *type(self.record).model_fields]

    def _repr_html_(self) -> str:
        from spikeproof.reporting.audits.page import Report

        return Report.of([self])._repr_html_()
