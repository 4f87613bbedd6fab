"""The record of a stress test. Accuracies are fractions, and means over what happens by chance."""

from pathlib import Path

from pydantic import BaseModel, Field

from spikeproof.records.audit import Accuracy, Subject
from spikeproof.records.text import read_record

FORMAT = 1
STRESS = "stress.json"


class StressPoint(Accuracy):
    """The accuracy at one strength. Its 95% interval covers the choice of both samples and devices."""

    strength: float
    """In the condition's unit."""
    devices: list[float]
    """Each simulated device's accuracy on its share of the samples."""


class Sweep(BaseModel):
    """One condition."""

    unit: str
    """What its strength measures."""
    headline: float
    """The strength that tables show and a bare `--require` tests."""
    points: list[StressPoint] = Field(min_length=1)
    """By rising strength."""

    def at(self, strength: float) -> StressPoint | None:
        return next((point for point in self.points if point.strength == strength), None)


class StressRecord(BaseModel):
    """stress.json. The fields that are not described mean what they do in audit.json."""

    format: int = FORMAT
    samples: int = Field(ge=1)
    devices: int
    """The number of simulated devices at each strength."""
    clean: Accuracy
    conditions: dict[str, Sweep]
    """What was measured, by name."""
    left_out: dict[str, str] = {}
    """The other conditions, each with the reason."""
    subject: Subject = Subject()
    notes: list[str] = []
    seed: int = 0
    version: str = ""
    kernel: str = "none"
    device: str = "cpu"
    seconds: float = 0.0
    fingerprint: str = ""
    sample_ids: list[int] = []


def is_stress(folder: Path) -> bool:
    return (folder / STRESS).is_file()


def read_stress(folder: Path) -> StressRecord:
    return read_record(StressRecord, folder / STRESS)
