"""A study's cells: one for each data set, row, varied value and seed."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from spikeproof.defenses.catalog import DEFENSES
from spikeproof.errors import InputError, unknown
from spikeproof.hashing import digest
from spikeproof.records.settings import flattened, merged, parse_fraction
from spikeproof.runs.recipe import defense_list, table_name
from spikeproof.studies.definition import MAX_CELLS, DataDefinition, RowDefinition, StudyDefinition

# A substitute model must not share its target's starting weights or batch order.
SUBSTITUTE_SEED_OFFSET = 1000
SEED = "{seed}"
STUDY_KEYS = {
    "train.seed": "seeds = [0, 1]",
    "train.data": 'data = ["fashion-mini"]',
    "audit.data": 'data = ["fashion-mini"]',
    "audit.minutes": "--minutes",
    "audit.attacks": 'columns = [{ name = "PGD-7", attack = "pgd7" }]',
}


@dataclass(frozen=True)
class StudyCell:
    data: DataDefinition
    row: str
    series: str
    x: float | None
    x_label: str
    seed: int
    audit_seed: int  # One for the whole study, so that every cell is audited on the same samples.
    target: str | None
    train: Mapping[str, Any]
    substitute: Mapping[str, Any] | None  # the recipe of the black-box attacks' source model
    audit: Mapping[str, Any]

    @property
    def location(self) -> str:
        return self.data.location or self.data.name

    @property
    def key(self) -> str:
        """Changes with what the study asks of this cell, and not with where its data lies."""
        return digest(
            json.dumps([self.target, self.train, self.substitute, self.audit], sort_keys=True, default=str)
        )

    def __str__(self) -> str:
        return f"{self.row} on {self.data.name}, seed {self.seed}"


def cells(study: StudyDefinition) -> list[StudyCell]:
    points = sum(math.prod(len(values) for values in row.axes.values()) for row in study.rows)
    if (count := points * len(study.data) * len(study.seeds)) > MAX_CELLS:
        raise InputError(f"The study has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it up.")
    found = [
        cell
        for data in study.data
        for row in study.rows
        if row.data is None or data.name in row.data
        for cell in _expand(study, data, row)
    ]
    names = [str(cell) for cell in found]
    if not found or len(set(names)) < len(names):
        twice = next((name for name in names if names.count(name) > 1), None)
        raise InputError(
            f"The study has {twice} twice. Rename one." if twice else "No row is on any of the data."
        )
    return found


def relocate(study: StudyDefinition, locations: Sequence[str]) -> None:
    """`NAME=PATH` says where a data set lies; a bare path or name stands in for the first one."""
    by_name = {data.name: data for data in study.data}
    for text in locations:
        name, equals, place = text.partition("=")
        if equals and name not in by_name and "/" not in name:
            raise unknown("data set of this study", name, by_name)
        if equals and name in by_name:
            by_name[name].location = place
        else:
            study.data[0].location = text


def _expand(study: StudyDefinition, data: DataDefinition, row: RowDefinition) -> Iterator[StudyCell]:
    attacks = list(dict.fromkeys(column.attack for column in study.columns if column.attack))
    black_box = any("source=source" in attack.replace(" ", "") for attack in attacks)
    for point in row.points():
        labels, (x_key, x) = row.labels(point), next(reversed(point.items()), ("", None))
        both = merged(*(part.model_dump(include={"train", "audit"}) for part in (study, data, row)), point)
        for key in STUDY_KEYS.keys() & flattened(both).keys():
            raise InputError(f"{row.name} sets {key}, which the study decides. Use {STUDY_KEYS[key]}.")
        # One checkpoint is one model, however many seeds the study has.
        seeded = row.target is None or SEED in row.target or SEED in str(both["audit"].get("weights"))
        for seed in study.seeds if seeded else [min(study.seeds)]:
            train = {**_with_seed(both["train"], "init", seed), "seed": seed}
            yield StudyCell(
                data,
                row=", ".join(labels),
                series=", ".join(labels[:-1] or labels),
                x=_number(x),
                x_label=x_key.rpartition(".")[2],
                seed=seed,
                audit_seed=min(study.seeds),
                target=row.target and row.target.replace(SEED, str(seed)),
                train=train,
                substitute=_substitute(train, study.substitute) if black_box else None,
                audit={"level": "standard", **_with_seed(both["audit"], "weights", seed), "attacks": attacks},
            )


def _with_seed(options: Mapping[str, Any], key: str, seed: int) -> Mapping[str, Any]:
    path = options.get(key)
    return {**options, key: path.replace(SEED, str(seed))} if isinstance(path, str) else options


def _substitute(train: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The row's recipe with `changes`, and without the settings of the defenses that these take away."""
    dropped: set[str] = set()
    if "defense" in changes:
        dropped = {*DEFENSES, *map(table_name, defense_list(train.get("defense", [])))}
        dropped -= set(map(table_name, defense_list(changes["defense"])))
    kept = {key: value for key, value in train.items() if key not in dropped}
    return merged(kept, changes, {"seed": train["seed"] + SUBSTITUTE_SEED_OFFSET})


def _number(value: Any) -> float | None:
    try:
        return float(parse_fraction(value))
    except (InputError, TypeError):
        return None
