"""Which conditions a stress test measures, and what the user requires of them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import Field

from spikeproof.conditions.catalog import CONDITIONS, parse_condition
from spikeproof.errors import InputError
from spikeproof.records.settings import Settings, parse_fraction
from spikeproof.records.stress import StressRecord


class Requirement(NamedTuple):
    """Without a `condition` it is of every one that was measured, and without a `strength` of the headline."""

    share: float
    condition: str | None = None
    strength: float | None = None


class StressOptions(Settings):
    conditions: str | list[str] = Field(default_factory=list)
    insist: bool = True  # A named condition that cannot be measured is an error, and is not just left out.
    samples: int = Field(1000, ge=1, lt=1 << 63)
    repeats: int = Field(1, ge=1, le=1000)
    seed: int = Field(0, ge=0)
    batch_size: int = Field(64, ge=1, le=1 << 31)

    @property
    def named(self) -> dict[str, list[float]]:
        """The conditions that the user asked for, each with the strengths given."""
        found: dict[str, list[float]] = {}
        for text in [self.conditions] if isinstance(self.conditions, str) else self.conditions:
            for name, strengths in map(parse_condition, [text] if "=" in text else text.split(",")):
                found[name] = sorted({*found.get(name, ()), *strengths})
        return found


class Planned(NamedTuple):
    strengths: list[float]
    headline: float


def plan_sweeps(options: StressOptions, required: Sequence[Requirement] = ()) -> dict[str, Planned]:
    """The named conditions, or else all, and whatever a requirement is about."""
    named, plan = options.named, {}
    for name, condition in CONDITIONS.items():
        wanted = [each.strength for each in required if each.condition == name]
        if not named or name in named or wanted:
            strengths = named.get(name) or list(condition.strengths)
            headline = strengths[-1] if named.get(name) else condition.headline
            plan[name] = Planned(sorted({*strengths, *filter(None, wanted)}), headline)
    return plan


def parse_requirement(text: str) -> Requirement:
    """Read "0.8", "background:0.8" or "background=1:0.8"."""
    condition, colon, share = text.rpartition(":")
    name, strengths = parse_condition(condition) if colon else (None, [])
    if "=" in share or len(strengths) > 1 or not 0 <= parse_fraction(share) <= 1:
        raise InputError(
            f"--require is {text}. Give a fraction from 0 to 1, as in 0.8 for 80% under every condition, or "
            "background=1:0.8 under one condition at one strength."
        )
    return Requirement(parse_fraction(share), name, *strengths)


def shortfalls(record: StressRecord, required: Sequence[Requirement]) -> Iterator[str]:
    if required and not record.conditions:
        yield "Requirement not met: no condition could be measured."
    for share, condition, strength in required:
        if condition in record.left_out:
            yield f"Requirement not met: {condition} was not measured. {record.left_out[condition]}"
            continue
        for name in [condition] if condition else record.conditions:
            sweep = record.conditions[name]
            if (point := sweep.at(strength or sweep.headline)) and point.low < share:
                yield (
                    f"Requirement not met: under {name}={point.strength:g} the interval reaches down to "
                    f"{point.low:.1%}, below {share:.1%}."
                )
