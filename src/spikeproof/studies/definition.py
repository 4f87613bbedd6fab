"""A study as its TOML file states it."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, model_validator

from spikeproof.attacks.catalog import ATTACKS
from spikeproof.attacks.spec import split_attacks
from spikeproof.conditions.catalog import CONDITIONS, parse_condition
from spikeproof.errors import InputError, look_up
from spikeproof.records.settings import Settings, flattened, merged, validate
from spikeproof.records.study import FORMAT, Scale
from spikeproof.records.text import check_format, read_toml

GRIDS = Path(__file__).parent / "grids"
STUDIES = {path.stem: path for path in sorted(GRIDS.glob("[!_]*.toml"))}
SCALES = get_args(Scale)
MAX_BASES = 8
MAX_CELLS = 10_000
# A column whose name has only these words is the clean accuracy.
CLEAN_WORDS = {"clean", "natural", "benign", "standard", "original", "unattacked", "no", "none", "attack"}
CLEAN_WORDS |= {"accuracy", "acc", "test", "top", "top1", "1"}

# An accent is the same whether it was typed as one character or as two.
RowName = Annotated[str, AfterValidator(partial(unicodedata.normalize, "NFC"))]
Percentage = Annotated[float, Field(ge=0, le=100)] | Literal["-"]


class Choices(Settings):
    """The study, a data set and a row may each set recipe keys and audit options. The later one wins."""

    train: dict[str, Any] = Field(default_factory=dict)
    """Recipe keys, and `recipe` to start from a named one. The seed and the data come from `seeds` and
    `data`.
    """
    audit: dict[str, Any] = Field(default_factory=dict)
    """Options of the audit, with inference settings under `set`. With `level = ""` only the columns' attacks
    run.
    """


class DataDefinition(Choices):
    name: str
    """A built-in data set's name, or any name for the one at `location`."""
    location: str | None = None
    """Where it lies. `--data NAME=PATH` changes that, and a bare `--data PATH` does so for the first data
    set.
    """


class ColumnDefinition(Settings):
    name: str
    """The column's heading. Without `attack` it must be an attack's name, such as `PGD-7`, or `Clean`."""
    attack: str | None = None
    """An attack as `--attacks` takes it, or `none` for the clean accuracy."""
    condition: str | None = None
    """In place of an attack, a condition of `stress` at one strength, as in `background=1`."""

    @model_validator(mode="after")
    def _attack_from_name(self) -> "ColumnDefinition":
        """A column without an attack is what its name says, so that "PGD-7" never shows clean accuracy."""
        words = re.findall(r"[^\W_]+", self.name.lower())
        attacks = {name.replace("-", ""): name for name in ATTACKS}
        if self.condition is not None:
            name, strengths = parse_condition(self.condition)
            if self.attack or len(strengths) > 1:
                raise InputError(
                    f"The column {self.name!r} has room for one attack, or one condition at one strength."
                )
            self.condition = f"{name}={(strengths or [CONDITIONS[name].headline])[0]!r}"
        elif self.attack is not None:
            self.attack = None if self.attack.strip() in ("", "none") else self.attack.strip()
        elif "".join(words) in attacks:
            self.attack = attacks["".join(words)]
        elif not (words and CLEAN_WORDS.issuperset(words)):
            raise InputError(
                f"The column {self.name!r} names neither an attack nor the clean accuracy. Give it an attack, as "
                'in { name = "PGD-50", attack = "pgd(steps=50)" }, or attack = "none" for the clean accuracy.'
            )
        if self.attack and len(split_attacks(self.attack)) != 1:
            raise InputError(f"The column {self.name!r} has several attacks. Give each a column of its own.")
        return self


class RowDefinition(Choices):
    name: RowName
    """The row's heading."""
    target: str | None = None
    """A run folder or `file.py:factory` to audit, in place of training."""
    vary: dict[str, Any] = Field(default_factory=dict)
    """Lists of values for keys of `train` and `audit`. Each combination becomes a row."""
    data: list[str] | None = None
    """The data sets that the row is limited to."""

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The dotted keys of `vary`, each with the values that it takes."""
        axes = flattened(self.vary)
        for key, values in axes.items():
            if not (isinstance(values, list) and values and key.startswith(("train.", "audit."))):
                raise InputError(
                    f"vary.{key} is {values!r}. Expected a list, as in vary.train.steps = [2, 4]."
                )
        return axes

    def points(self) -> Iterator[dict[str, Any]]:
        """Each combination of the varied values."""
        axes = self.axes
        if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
            raise InputError(f"{self.name} has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it up.")
        return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))

    def labels(self, point: Mapping[str, Any]) -> list[str]:
        """The parts of the name of this row at `point`."""
        return [self.name, *(f"{key.rpartition('.')[2]} = {value}" for key, value in point.items())]


class StudyDefinition(Choices):
    """The keys of a study's file.

    `extends` names a built-in study or another file to start from. The study, a data set, a column and a row
    may each have a table named after a scale, with changes for that scale. There, `skip = true` drops the
    entry.
    """

    format: int = FORMAT
    """The version of the file's layout."""
    title: str = ""
    """A sentence above each table."""
    source: str | None = None
    """Where the published figures come from."""
    notes: list[str] = Field(default_factory=list)
    """Sentences below each table."""
    seeds: list[Annotated[int, Field(ge=0)]] = Field(default_factory=lambda: [0], min_length=1)
    """Each row is trained once for each seed, and all are audited on the same samples. `{seed}` may stand in
    `target`, `audit.weights` and `train.init`. A `target` without it is one model.
    """
    plot: Literal["accuracy", "gtc", "spikes"] | None = None
    """Draw accuracy against the last varied key (a number), GTC by epoch, or audited accuracy against spikes.
    """
    substitute: dict[str, Any] = Field(default_factory=lambda: {"defense": "none"})
    """Changes to a row's recipe for the model that `source=source` attacks. Its seed is the row's plus 1,000.
    """
    data: list[DataDefinition] = Field(min_length=1)
    """The data sets, with one table for each."""
    columns: list[ColumnDefinition] = Field(default_factory=lambda: [ColumnDefinition(name="Clean")])
    """The columns beside the audited accuracy."""
    authors_clipping: bool = False
    """Add three columns for the STOD authors' attacks on normalized, clipped images: ε = 0, FGSM and PGD-7."""
    rows: list[RowDefinition] = Field(min_length=1)
    """The models."""
    published: dict[str, dict[RowName, list[Percentage]]] = Field(default_factory=dict)
    """For each data set and row, one percentage for each column (skipped ones too), or `"-"`."""

    @model_validator(mode="after")
    def _one_figure_per_column(self) -> "StudyDefinition":
        if self.published and not self.source:
            raise InputError('There are published figures, and no source. Name it, as in source = "Table 1".')
        for data, rows in self.published.items():
            for name, figures in rows.items():
                if len(figures) != len(self.columns):
                    raise InputError(
                        f"published.{data} has {len(figures)} figures for {name!r}, and the study has "
                        f'{len(self.columns)} columns. Write "-" for a figure that was not published.'
                    )
        return self


def study_file(source: str) -> Path:
    """The file at that path, or else the built-in study of that name."""
    return (
        Path(source) if Path(source).is_file() or Path(source).suffix else look_up("study", source, STUDIES)
    )


def read_definition(source: str, scale: str) -> StudyDefinition:
    """The built-in study of that name, or the file at that path, as it stands at `scale`."""
    look_up("scale", scale, dict.fromkeys(SCALES))
    path = study_file(source)
    lineage = _lineage(path)
    # Without changes a study is at its full size, which must not pass for the medium one.
    if scale == "medium" and scale not in lineage[-1]:
        raise InputError(
            f"{source} has no medium scale. Use another --scale, or give the study a [medium] table."
        )
    table = _at_scale(lineage[-1], scale)
    skipped: dict[str, set[int]] = {"data": set(), "columns": set(), "rows": set()}
    for key in skipped:
        if isinstance(table.get(key), list):
            table[key] = _entries(table, key, scale)
            skipped[key] = {n for n, entry in enumerate(table[key]) if entry.pop("skip", False) is True}
    study = validate(StudyDefinition, table, str(path))
    _refuse_unknown_names(study, lineage)
    for figures in (figures for rows in study.published.values() for figures in rows.values()):
        figures[:] = _without(figures, skipped["columns"])
    for key, places in skipped.items():
        setattr(study, key, _without(getattr(study, key), places))
    if not study.data:
        raise InputError(f"{path} skips all of its data at {scale} scale. Use another --scale.")
    return study


def _entries(table: Mapping[str, Any], key: str, scale: str) -> list[dict[str, Any]]:
    """The data sets, columns or rows at `scale`. A bare name is short for a table with only that name."""
    listed = table[key] if isinstance(table.get(key), list) else []
    return [_at_scale(entry if isinstance(entry, Mapping) else {"name": entry}, scale) for entry in listed]


def _without(entries: list[Any], places: set[int]) -> list[Any]:
    return [entry for place, entry in enumerate(entries) if place not in places]


def _refuse_unknown_names(study: StudyDefinition, lineage: list[dict[str, Any]]) -> None:
    """A name may also be one that the study has only at another scale, or that a study it extends has."""
    data: dict[str, None] = {}
    rows: dict[str, None] = {}
    for ancestor, scale in itertools.product(reversed(lineage), SCALES):
        table = _at_scale(ancestor, scale)
        data |= {str(entry.get("name")): None for entry in _entries(table, "data", scale)}
        for entry in _entries(table, "rows", scale):
            row = validate(
                RowDefinition, {key: entry[key] for key in ("name", "vary") if key in entry}, "rows"
            )
            rows |= {", ".join(row.labels(point)): None for point in row.points()}
    for row in study.rows:
        for name in row.data or ():
            look_up(f"data set in row {row.name!r}:", name, data)
    for name, figures in study.published.items():
        look_up("data set in [published]:", name, data)
        for label in figures:
            look_up(f"row in [published.{name}]:", label, rows)


def _lineage(path: Path, depth: int = 0) -> list[dict[str, Any]]:
    """The tables of the studies that this one `extends`, and last its own, each laid over the one before."""
    table = read_toml(path)
    check_format(table.get("format", FORMAT), FORMAT, path)
    if (base := table.pop("extends", None)) is None:
        return [table]
    if depth == MAX_BASES:
        raise InputError(f"{path} extends more than {MAX_BASES} studies in a row. Do they form a circle?")
    built_in = GRIDS / f"{base}.toml"
    bases = _lineage(built_in if built_in.is_file() else path.parent / str(base), depth + 1)
    leaves_ours = built_in.is_file() and path.parent != GRIDS
    return [*bases, _over(_uncaptioned(bases[-1]) if leaves_ours else bases[-1], table)]


def _uncaptioned(table: Mapping[str, Any]) -> dict[str, Any]:
    """A built-in study's title and notes describe its own rows, and not those of a study that extends it."""
    kept = {key: value for key, value in table.items() if key not in ("title", "notes")}
    return kept | {scale: _uncaptioned(kept[scale]) for scale in SCALES if scale in kept}


def _at_scale(table: Mapping[str, Any], scale: str) -> dict[str, Any]:
    changes = table.get(scale, {})
    if not isinstance(changes, Mapping):
        raise InputError(f"In a study, {scale} must be a table of changes, such as {scale}.train.epochs = 2.")
    return _over({key: value for key, value in table.items() if key not in SCALES}, changes)


def _over(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    # The keys of `published` are names of rows and data, in which a dot is only a dot.
    published = top.get("published", base.get("published"))
    rest = merged(*({k: v for k, v in table.items() if k != "published"} for table in (base, top)))
    return rest if published is None else {**rest, "published": published}
