"""A study's record and the tables that are made from it, as files in the study's folder."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import groupby
from math import comb
from pathlib import Path

from filelock import FileLock

from spikeproof.errors import InputError
from spikeproof.records.atomic import write_json
from spikeproof.records.folders import LOCK, guard_folder, relative_to
from spikeproof.records.ranking import Ranking
from spikeproof.records.study import CellRecord, RowRecord, Scale, StudyRecord, TableRecord, read_study
from spikeproof.records.text import read_toml
from spikeproof.reporting.audits.finding import study_entries
from spikeproof.reporting.audits.methods import Method, methods_of, mismatches, ranking_of
from spikeproof.reporting.study import is_study_table, study_files, write_scales, write_study
from spikeproof.studies.definition import SCALES, STUDIES, StudyDefinition
from spikeproof.studies.grid import StudyCell


class StudyTables:
    """NAME-SCALE.json with its four tables, and NAME-scales.* once the study has run at several scales."""

    def __init__(
        self, study: StudyDefinition, file: Path, scale: Scale, folder: Path, cells: Sequence[StudyCell]
    ) -> None:
        self.study, self.file, self.scale, self.folder, self.cells = study, file, scale, folder, cells
        self.stem, self._scales_stem = (folder / f"{file.stem}-{end}" for end in (scale, "scales"))
        self._earlier: dict[tuple[str, str, int], CellRecord] = {}

    def claim(self) -> None:
        """Refuse to replace somebody else's file, or the tables of another study of this name."""
        names = [path.name for stem in (self.stem, self._scales_stem) for path in study_files(stem)]
        path = self._record_path(self.scale)
        guard_folder(self.folder, {path.name: read_study, **dict.fromkeys(names, is_study_table)})
        if not path.exists():
            return
        if not self._is_this_study(earlier := read_study(path)):
            origin = f", from {earlier.file}" if earlier.file else ""
            raise InputError(
                f"{path} holds another study of this name{origin}. Rename this one's file, or choose another --out."
            )
        if earlier.columns == [column.name for column in self.study.columns]:
            rows = [(table.data, row) for table in earlier.tables for row in table.rows]
            self._earlier = {(data, row.name, o.seed): o for data, row in rows for o in row.outcomes}

    def lock(self) -> FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / f".{self.stem.name}{LOCK}")

    def write(self, outcomes: Mapping[str, CellRecord]) -> StudyRecord:
        """`outcomes` are by the cell's name. A cell without one has not run."""
        record = self._record(outcomes)
        write_json(self._record_path(self.scale), record.model_dump(mode="json", exclude_none=True))
        write_study(record, self.stem)
        records = [found for scale in SCALES if (found := self._stored(scale))]
        if len(records) > 1:
            write_scales(records, self._scales_stem)
        return record

    def _record_path(self, scale: str) -> Path:
        return self.folder / f"{self.file.stem}-{scale}.json"

    def _stored(self, scale: str) -> StudyRecord | None:
        try:
            record = read_study(self._record_path(scale))
        except InputError:
            return None
        return record if self._is_this_study(record) else None

    def _is_this_study(self, record: StudyRecord) -> bool:
        """By its file, where that is known and has not moved; else by its title and rows."""
        if record.file and (file := STUDIES.get(record.file, self.folder / record.file)).is_file():
            return file.samefile(self.file) or read_toml(file) == read_toml(self.file)
        then, now = {row.name for t in record.tables for row in t.rows}, {cell.row for cell in self.cells}
        return then == now or (record.title == self.study.title and bool(then & now))

    def _record(self, outcomes: Mapping[str, CellRecord]) -> StudyRecord:
        tables = []
        for data, cells in groupby(self.cells, lambda cell: cell.data.name):
            rows = [self._row([*seeds], outcomes) for _, seeds in groupby(cells, lambda cell: cell.row)]
            tables.append(table := TableRecord(data=data, rows=rows))
            table.rankings = _rankings(self.folder, table)
        built_in = self.file in STUDIES.values()
        # A study that extends a built-in one inherits its source, whether or not any row is from there.
        cited = built_in or any(row.published for table in tables for row in table.rows)
        return StudyRecord(
            source=self.study.source if cited else None,
            version=version("spikeproof"),
            name=self.file.stem,
            file=self.file.stem if built_in else relative_to(self.folder, self.file),
            scale=self.scale,
            columns=[column.name for column in self.study.columns],
            by_chance=[f"{c.name}: {c.condition}" for c in self.study.columns if c.condition],
            x_label=next((cell.x_label for cell in self.cells if cell.x_label), ""),
            tables=tables,
            **self.study.model_dump(include={"title", "notes", "plot"}),
        )

    def _row(self, seeds: list[StudyCell], outcomes: Mapping[str, CellRecord]) -> RowRecord:
        first = seeds[0]
        figures = self.study.published.get(first.data.name, {}).get(first.row, [])
        return RowRecord(
            name=first.row,
            series=first.series,
            x=first.x,
            published=[None if isinstance(figure, str) else round(figure / 100, 6) for figure in figures],
            outcomes=[
                self._outcome(cell, outcomes.get(str(cell), CellRecord(seed=cell.seed))) for cell in seeds
            ],
        )

    def _outcome(self, cell: StudyCell, today: CellRecord) -> CellRecord:
        """A cell that was finished and fails today, as when its data has moved, keeps its figures."""
        outcome = today.model_copy(update={"key": cell.key})
        earlier = self._earlier.get((cell.data.name, cell.row, cell.seed))
        if outcome.error and earlier and earlier.key in (None, cell.key):
            outcome.measured, outcome.audit = earlier.measured, earlier.audit
        return outcome


def _rankings(folder: Path, table: TableRecord) -> list[Ranking]:
    """Rows that differ in their threat are not compared. The correction covers all pairs in the table."""
    if all(len(row.outcomes) == 1 for row in table.rows):
        return []
    try:
        entries = study_entries(folder, [table])
    except InputError:  # Another process is replacing an audit, and will write the tables after it.
        return []
    groups: list[list[Method]] = []
    for method in methods_of(entries):
        alike = (group for group in groups if not mismatches([group[0].seeds[0], method.seeds[0]]))
        if group := next(alike, None):
            group.append(method)
        else:
            groups.append([method])
    pairs = sum(comb(sum(method.trusted for method in group), 2) for group in groups)
    return [ranking for group in groups if (ranking := ranking_of(group, pairs))]
