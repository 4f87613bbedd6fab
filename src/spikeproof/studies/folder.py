"""A study's folder. Runs and audits are named by what decides them, so identical ones are made once."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spikeproof import progress
from spikeproof.data import sources
from spikeproof.data.dataset import Dataset
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError
from spikeproof.hashing import file_digest
from spikeproof.records.run import FACTS, WEIGHTS, is_run, read_facts
from spikeproof.runs.resolve import Request, resolve
from spikeproof.studies.grid import StudyCell


@dataclass
class StudyFolder:
    path: Path
    load: Callable[[str, DataOptions], Dataset] = sources.load
    _datasets: dict[tuple[str, str], Dataset] = field(default_factory=dict)

    def request(self, cell: StudyCell, train: Mapping[str, Any]) -> Request:
        """`train` holds recipe keys, and under `recipe` the name or file of a recipe to start from."""
        settings = {key: value for key, value in train.items() if key != "recipe"}
        return resolve(train.get("recipe") or None, {**settings, "data": cell.location}, load=self._dataset)

    def run_folder(self, request: Request) -> Path:
        choices = request.recipe.deciding_keys()
        name = "-".join(part.rpartition(":")[2] for part in (request.recipe.model, *request.recipe.defense))
        inputs = [*filter(None, (request.dataset.content_hash, request.code.hash, request.init_hash))]
        first = self.path / "runs" / f"{name}-{_digest(choices, *inputs)}"
        # The first release named a run by where its starting weights lay, and not by the modules it imports.
        if is_run(first) and read_facts(first).imports_hash is None:
            return first
        if request.init_hash:
            del choices["init"]
        return first.with_name(
            f"{name}-{_digest(choices, *inputs, *filter(None, [request.code.imports_hash]))}"
        )

    def audit_folder(self, cell: StudyCell) -> Path:
        substitute = cell.substitute and self.run_folder(self.request(cell, cell.substitute)).name
        if cell.target is None:
            subject = [self.run_folder(self.request(cell, cell.train)).name]
        else:
            files = [
                Path(cell.target) / WEIGHTS,
                Path(cell.target.rpartition(":")[0]),
                Path(cell.audit.get("weights", "")),
            ]
            subject = [cell.target, cell.location, *(file_digest(path) for path in files if path.is_file())]
        return self.path / "audits" / _digest(subject, substitute, cell.audit_seed, cell.audit)

    def _dataset(self, location: str, options: DataOptions) -> Dataset:
        key = (location, options.model_dump_json())
        if key not in self._datasets:
            self._datasets[key] = self._as_first_read(location, options) or self.load(location, options)
        return self._datasets[key]

    def _as_first_read(self, location: str, options: DataOptions) -> Dataset | None:
        """The samples that the first release trained runs here on, if that data is now read otherwise.

        The study goes on with those, so that it keeps its runs and its rows can be compared.
        """
        first, known = None, set()
        for facts in self.path.glob(f"runs/*/{FACTS}"):
            with suppress(InputError):
                known |= {found.data_hash for found in [read_facts(facts.parent)] if found.readers == 1}
        with suppress(InputError), progress.shown(False):
            first = self.load(location, options.as_read_before(1, None)) if known else None
            if first is None or first.content_hash not in known:
                return None
            today = self.load(location, options)
            if all(
                getattr(today, key) == getattr(first, key) for key in ("content_hash", "split_hash", "form")
            ):
                return None
        if first:
            progress.say(
                f"{first.name} is read as spikeproof 0.1.0 read it for the runs in {self.path}. "
                "For today's reading, choose another --out."
            )
        return first


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]
