"""A study as its TOML file states it. The keys are described in docs/studies.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from spikeproof.errors import InputError, look_up, unknown
from spikeproof.records.settings import Settings, merged, validate
from spikeproof.records.study import FORMAT
from spikeproof.records.text import check_format, read_toml

GRIDS = Path(__file__).parent / "grids"
STUDIES = {path.stem: path for path in sorted(GRIDS.glob("[!_]*.toml"))}
SCALES = ("small", "paper")
MAX_BASES = 8

Scale = Literal["small", "paper"]
Percentage = Annotated[float, Field(ge=0, le=100)] | Literal["-"]


class Part(Settings):
    """The study, a data set and a row may each set recipe keys and audit options. The later one wins."""

    train: dict[str, Any] = Field(default_factory=dict)
    """Recipe keys, and `recipe` to start from a named one. The seed and the data come from `seeds` and
    `data`.
    """
    audit: dict[str, Any] = Field(default_factory=dict)
    """Options of the audit, with inference settings under `set`. With `level = ""` only the columns' attacks
    run.
    """


class Data(Part):
    name: str
    """A built-in data set's name, or any name for the one at `location`."""
    location: str | None = None
    """Where it lies. `--data NAME=PATH` changes that, and a bare `--data PATH` does so for the first data
    set.
    """


class Column(Settings):
    name: str
    """The column's heading."""
    attack: str | None = None
    """An attack, as `--attacks` takes it. Without one, the column holds the clean accuracy."""


class Row(Part):
    name: str
    """The row's heading."""
    target: str | None = None
    """A run folder or `file.py:factory` to audit, in place of training."""
    vary: dict[str, Any] = Field(default_factory=dict)
    """Lists of values for keys of `train` and `audit`. Each combination becomes a row."""
    data: list[str] | None = None
    """The data sets that the row is limited to."""


class Study(Part):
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
    """Each row is trained and audited once for each seed."""
    plot: Literal["accuracy", "gtc", "spikes"] | None = None
    """Draw accuracy against the last varied key (a number), GTC by epoch, or audited accuracy against spikes.
    """
    substitute: dict[str, Any] = Field(default_factory=lambda: {"defense": "none"})
    """Changes to a row's recipe for the model that `source=source` attacks. Its seed is the row's plus 1,000.
    """
    data: list[Data] = Field(min_length=1)
    """The data sets, with one table for each."""
    columns: list[Column] = Field(default_factory=lambda: [Column(name="Clean")])
    """The columns beside the audited accuracy."""
    rows: list[Row] = Field(min_length=1)
    """The models."""
    published: dict[str, dict[str, list[Percentage]]] = Field(default_factory=dict)
    """For each data set and row, one percentage for each column (skipped ones too), or `"-"`."""

    @model_validator(mode="after")
    def _one_figure_per_column(self) -> "Study":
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


def read_definition(source: str, scale: str) -> Study:
    """The built-in study of that name, or the file at that path, as it stands at `scale`."""
    look_up("scale", scale, dict.fromkeys(SCALES))
    path = (
        Path(source) if Path(source).is_file() or Path(source).suffix else look_up("study", source, STUDIES)
    )
    table = _at_scale(_with_bases(path), scale)
    skipped: dict[str, set[int]] = {"data": set(), "columns": set(), "rows": set()}
    for key in skipped:
        if isinstance(table.get(key), list):
            entries = [entry if isinstance(entry, Mapping) else {"name": entry} for entry in table[key]]
            scaled = [_at_scale(entry, scale) for entry in entries]
            skipped[key] = {n for n, entry in enumerate(scaled) if entry.pop("skip", False) is True}
            table[key] = scaled
    study = validate(Study, table, str(path))
    _refuse_unknown_data(study)
    for figures in (figures for rows in study.published.values() for figures in rows.values()):
        figures[:] = _without(figures, skipped["columns"])
    for key, places in skipped.items():
        setattr(study, key, _without(getattr(study, key), places))
    if not study.data:
        raise InputError(f"{path} skips all of its data at {scale} scale. Use the other --scale.")
    return study


def _without(entries: list[Any], places: set[int]) -> list[Any]:
    return [entry for place, entry in enumerate(entries) if place not in places]


def _refuse_unknown_data(study: Study) -> None:
    names = dict.fromkeys(data.name for data in study.data)
    for row in study.rows:
        if row.data and not names.keys() & set(row.data):
            raise unknown(f"data set in row {row.name!r}:", row.data[0], names)


def _with_bases(path: Path, depth: int = 0) -> dict[str, Any]:
    """The file's table over that of the study which it `extends`."""
    table = read_toml(path)
    check_format(table.get("format", FORMAT), FORMAT, path)
    if (base := table.pop("extends", None)) is None:
        return table
    if depth == MAX_BASES:
        raise InputError(f"{path} extends more than {MAX_BASES} studies in a row. Do they form a circle?")
    built_in = GRIDS / f"{base}.toml"
    return _over(_with_bases(built_in if built_in.is_file() else path.parent / str(base), depth + 1), table)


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
