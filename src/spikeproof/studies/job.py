"""One process's work on a study: running its cells, and gathering what any process has finished."""

import math
import os
import time
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from spikeproof import progress
from spikeproof.errors import InputError, is_disk_full
from spikeproof.records.atomic import write_text
from spikeproof.records.audit import is_audit
from spikeproof.records.folders import FolderBusy
from spikeproof.records.study import CellRecord, Scale, StudyRecord
from spikeproof.records.text import read_text
from spikeproof.studies.cost import estimate, explain
from spikeproof.studies.definition import StudyDefinition
from spikeproof.studies.folder import StudyFolder
from spikeproof.studies.grid import StudyCell, cells
from spikeproof.studies.measure import measure
from spikeproof.studies.tables import StudyTables
from spikeproof.training.loop import OutOfTime

FAILURE = "failure.txt"
SECONDS_BETWEEN_TRIES = 2.0


class StudyJob:
    """After `run`, `failed` lists this job's cells that failed, and `stopped` says whether its time ran out."""

    def __init__(
        self, study: StudyDefinition, file: Path, scale: Scale, home: StudyFolder, device: torch.device
    ) -> None:
        self.study, self.home, self.device, self.cells = study, home, device, cells(study)
        self.tables = StudyTables(study, file, scale, home.path, self.cells)
        self.failed: list[StudyCell] = []
        self.stopped = False
        self._outcomes: dict[str, CellRecord] = {}
        self._tried: set[str] = set()
        by_name = {str(cell): cell for cell in self.cells}
        self._audit_folder = cache(lambda name: home.audit_folder(by_name[name]))

    def run(self, shard: tuple[int, int] = (1, 1), deadline: float = math.inf) -> StudyRecord:
        """Run this shard's cells until `deadline`, and write the record and the tables after each."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
            raise InputError("A study does not run under torchrun. Start one process for each --device.")
        self.tables.claim()
        mine = shard_of(self.cells, *shard)
        cost = estimate(mine, self.home, self.device)
        if mine and len(cost.errors) == len(mine):
            first, error = next(iter(cost.errors.items()))
            raise InputError(f"No cell of {self.tables.file.stem} can run. {first}: {error}")
        progress.say(str(cost))
        try:
            self._work_through(mine, deadline)
        except OutOfTime:
            self.stopped = True
        return self._publish()

    def _work_through(self, mine: Sequence[StudyCell], deadline: float) -> None:
        waiting = deque(mine)
        while waiting:
            cell = waiting.popleft()
            try:
                if not self._is_measured(cell):
                    self._outcomes[str(cell)] = self._attempt(cell, deadline)
            except FolderBusy:
                if time.monotonic() >= deadline:
                    raise OutOfTime from None
                waiting.append(cell)
                time.sleep(SECONDS_BETWEEN_TRIES)
                continue
            outcome = self._outcomes[str(cell)]
            progress.say(f"[{len(mine) - len(waiting)}/{len(mine)}] {cell}: {_verdict(outcome)}")
            self._tried.add(str(cell))
            if outcome.error:
                self.failed.append(cell)
            if waiting and not self._is_measured(waiting[0]):
                self._publish()

    def _publish(self) -> StudyRecord:
        """Gather and write under one lock, so that no process replaces the tables by emptier ones."""
        with self.tables.lock():
            for cell in self.cells:
                if not (str(cell) in self._tried or self._is_measured(cell)):
                    self._outcomes[str(cell)] = self._left_by_others(cell)
            return self.tables.write(self._outcomes)

    def _is_measured(self, cell: StudyCell) -> bool:
        return str(cell) in self._outcomes and self._outcomes[str(cell)].measured is not None

    def _attempt(self, cell: StudyCell, deadline: float) -> CellRecord:
        folder = None
        try:
            folder = self._audit_folder(str(cell))
            measured = measure(self.study, cell, self.home, self.device, deadline)
        except (FolderBusy, OutOfTime):
            raise
        except Exception as error:
            if is_disk_full(error):
                raise
            if folder:
                write_text(folder / FAILURE, explain(error))
            return CellRecord(seed=cell.seed, error=explain(error))
        (folder / FAILURE).unlink(missing_ok=True)
        audit = folder.relative_to(self.home.path).as_posix()
        return CellRecord(seed=cell.seed, measured=measured, audit=audit)

    def _left_by_others(self, cell: StudyCell) -> CellRecord:
        """A cell of another process or of an earlier day: read back if it is finished, and never started here."""
        try:
            folder = self._audit_folder(str(cell))
        except Exception as error:
            self._tried.add(str(cell))
            return CellRecord(seed=cell.seed, error=explain(error))
        while is_audit(folder):
            try:
                return self._attempt(cell, deadline=-math.inf)
            except OutOfTime:
                return CellRecord(seed=cell.seed)
            except FolderBusy:
                time.sleep(SECONDS_BETWEEN_TRIES)
        failure = folder / FAILURE
        return CellRecord(seed=cell.seed, error=read_text(failure) if failure.exists() else None)


def parse_shard(text: str) -> tuple[int, int]:
    number, slash, count = text.partition("/")
    if not (slash and number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise InputError(f"--shard is {text!r}. Expected K/N with K from 1 to N, as in 2/4.")
    return int(number), int(count)


def shard_of(every: Sequence[StudyCell], number: int, count: int) -> list[StudyCell]:
    """Cells that share a run stay together, so that no job waits for another's training."""
    runs = [repr((cell.data.name, cell.target, cell.train)) for cell in every]
    places = {run: place for place, run in enumerate(dict.fromkeys(runs))}
    return [cell for cell, run in zip(every, runs, strict=True) if places[run] % count == number - 1]


def _verdict(outcome: CellRecord) -> str:
    if outcome.measured is None:
        return f"failed: {outcome.error}"
    return f"clean {outcome.measured.clean.accuracy:.1%}, audited {outcome.measured.audited.accuracy:.1%}"
