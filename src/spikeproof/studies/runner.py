"""Running a study's cells, and gathering whatever is finished into its record."""

import os
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import torch
from filelock import FileLock

from spikeproof import progress
from spikeproof.errors import InputError, is_disk_full
from spikeproof.records.atomic import write_json, write_text
from spikeproof.records.audit import is_audit
from spikeproof.records.folders import LOCK, FolderBusy, guard_folder
from spikeproof.records.study import Outcome, RowRecord, StudyRecord, TableRecord, read_study
from spikeproof.records.text import read_text, read_toml
from spikeproof.reporting.study import is_study_table, study_files, write_study
from spikeproof.studies.cost import estimate, explain
from spikeproof.studies.definition import STUDIES, Scale, Study
from spikeproof.studies.grid import Cell, cells
from spikeproof.studies.measure import measure
from spikeproof.studies.store import Store

FAILURE = "failure.txt"
SECONDS_BETWEEN_TRIES = 2.0


@dataclass
class StudyRun:
    study: Study
    file: Path
    scale: Scale
    store: Store
    device: torch.device

    def __post_init__(self) -> None:
        self.name, self.cells = self.file.stem, cells(self.study)
        self.stem = self.store.folder / f"{self.name}-{self.scale}"
        self.record_path = self.stem.with_name(f"{self.stem.name}.json")
        self._outcomes: dict[str, Outcome] = {}
        self._earlier: dict[tuple[str, str, int], Outcome] = {}
        self.failed: list[Cell] = []
        self._folders: dict[str, Path] = {}
        self._tried: set[str] = set()

    def run(self, shard: tuple[int, int] = (1, 1)) -> StudyRecord:
        """Run this shard's cells, and write the record and the tables after each."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
            raise InputError("A study does not run under torchrun. Start one process for each --device.")
        self._claim_name()
        mine = shard_of(self.cells, *shard)
        cost = estimate(mine, self.store, self.device)
        if mine and len(cost.errors) == len(mine):
            first, error = next(iter(cost.errors.items()))
            raise InputError(f"No cell of {self.name} can run. {first}: {error}")
        progress.say(str(cost))
        waiting = deque(mine)
        while waiting:
            cell = waiting.popleft()
            try:
                if not self._is_measured(cell):
                    self._outcomes[str(cell)] = self._attempt(cell)
            except FolderBusy:
                waiting.append(cell)
                time.sleep(SECONDS_BETWEEN_TRIES)
                continue
            progress.say(
                f"[{len(mine) - len(waiting)}/{len(mine)}] {cell}: {_verdict(self._outcomes[str(cell)])}"
            )
            self._tried.add(str(cell))
            if self._outcomes[str(cell)].error:
                self.failed.append(cell)
            if waiting and not self._is_measured(waiting[0]):
                self._publish()
        return self._publish()

    def _claim_name(self) -> None:
        """Refuse to replace somebody else's file, or the tables of another study of this name."""
        tables = dict.fromkeys((path.name for path in study_files(self.stem)), is_study_table)
        guard_folder(self.store.folder, {self.record_path.name: read_study, **tables})
        if not self.record_path.exists():
            return
        earlier = read_study(self.record_path)
        if not self._is_same_study(earlier):
            raise InputError(
                f"{self.record_path} holds another study of the name {self.name}"
                + (f", from {earlier.file}" if earlier.file else "")
                + ". Rename this one's file, or choose another --out."
            )
        if earlier.columns == [column.name for column in self.study.columns]:
            self._earlier = {
                (table.data, row.name, outcome.seed): outcome
                for table in earlier.tables
                for row in table.rows
                for outcome in row.outcomes
            }

    def _is_same_study(self, earlier: StudyRecord) -> bool:
        """By its file, where that is known and has not moved; else by its title and rows."""
        if earlier.file and (file := STUDIES.get(earlier.file, self.store.folder / earlier.file)).is_file():
            return file.samefile(self.file) or read_toml(file) == read_toml(self.file)
        before, now = {row.name for t in earlier.tables for row in t.rows}, {cell.row for cell in self.cells}
        return (earlier.title == self.study.title and bool(before & now)) or before == now

    def _writing(self) -> FileLock:
        self.store.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.stem.with_name(f".{self.stem.name}{LOCK}"))

    def _publish(self) -> StudyRecord:
        """Gather and write under one lock, so that no process replaces the tables by emptier ones."""
        with self._writing():
            for cell in self.cells:
                if not (str(cell) in self._tried or self._is_measured(cell)):
                    self._outcomes[str(cell)] = self._left_by_others(cell)
            record = self._record()
            write_json(self.record_path, record.model_dump(mode="json", exclude_none=True))
            write_study(record, self.stem)
        return record

    def _is_measured(self, cell: Cell) -> bool:
        return str(cell) in self._outcomes and self._outcomes[str(cell)].measured is not None

    def _audit_folder(self, cell: Cell) -> Path:
        if str(cell) not in self._folders:
            self._folders[str(cell)] = self.store.audit_folder(cell)
        return self._folders[str(cell)]

    def _attempt(self, cell: Cell) -> Outcome:
        folder = None
        try:
            folder = self.store.audit_folder(cell)
            measured = measure(self.study, cell, self.store, self.device)
        except FolderBusy:
            raise
        except Exception as error:
            if is_disk_full(error):
                raise
            if folder:
                write_text(folder / FAILURE, explain(error))
            return Outcome(seed=cell.seed, error=explain(error))
        (folder / FAILURE).unlink(missing_ok=True)
        return Outcome(
            seed=cell.seed, measured=measured, audit=folder.relative_to(self.store.folder).as_posix()
        )

    def _left_by_others(self, cell: Cell) -> Outcome:
        """A cell of another process or of an earlier day: read back if it is finished, and never started here."""
        try:
            folder = self._audit_folder(cell)
        except Exception as error:
            self._tried.add(str(cell))
            return Outcome(seed=cell.seed, error=explain(error))
        while is_audit(folder):
            try:
                return self._attempt(cell)
            except FolderBusy:
                time.sleep(SECONDS_BETWEEN_TRIES)
        return Outcome(
            seed=cell.seed, error=read_text(folder / FAILURE) if (folder / FAILURE).exists() else None
        )

    def _record(self) -> StudyRecord:
        tables = [
            TableRecord(
                data=name, rows=[self._row(list(seeds)) for _, seeds in groupby(group, lambda c: c.row)]
            )
            for name, group in groupby(self.cells, lambda cell: cell.data.name)
        ]
        return StudyRecord(
            version=version("spikeproof"),
            name=self.name,
            file=self.name if self.file in STUDIES.values() else _relative(self.file, self.store.folder),
            scale=self.scale,
            columns=[column.name for column in self.study.columns],
            x_label=next((cell.x_label for cell in self.cells if cell.x_label), ""),
            tables=tables,
            **self.study.model_dump(include={"title", "source", "notes", "plot"}),
        )

    def _row(self, seeds: list[Cell]) -> RowRecord:
        first = seeds[0]
        figures = self.study.published.get(first.data.name, {}).get(first.row, [])
        return RowRecord(
            name=first.row,
            series=first.series,
            x=first.x,
            published=[None if isinstance(figure, str) else round(figure / 100, 6) for figure in figures],
            outcomes=[self._outcome(cell) for cell in seeds],
        )

    def _outcome(self, cell: Cell) -> Outcome:
        """A cell that was finished and fails today, as when its data has moved, keeps its figures."""
        outcome = self._outcomes.get(str(cell), Outcome(seed=cell.seed)).model_copy(update={"key": cell.key})
        earlier = self._earlier.get((cell.data.name, cell.row, cell.seed))
        if outcome.error and earlier and earlier.key in (None, cell.key):
            outcome.measured, outcome.audit = earlier.measured, earlier.audit
        return outcome


def _relative(file: Path, folder: Path) -> str:
    try:
        return Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()
    except ValueError:  # On Windows, another drive.
        return str(file.resolve())


def parse_shard(text: str) -> tuple[int, int]:
    number, slash, count = text.partition("/")
    if not (slash and number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise InputError(f"--shard is {text!r}. Expected K/N with K from 1 to N, as in 2/4.")
    return int(number), int(count)


def shard_of(every: Sequence[Cell], number: int, count: int) -> list[Cell]:
    """Cells that share a run stay together, so that no job waits for another's training."""
    runs = [repr((cell.data.name, cell.target, cell.train)) for cell in every]
    places = {run: place for place, run in enumerate(dict.fromkeys(runs))}
    return [cell for cell, run in zip(every, runs, strict=True) if places[run] % count == number - 1]


def _verdict(outcome: Outcome) -> str:
    if outcome.measured is None:
        return f"failed: {outcome.error}"
    return f"clean {outcome.measured.clean.accuracy:.1%}, audited {outcome.measured.audited.accuracy:.1%}"
