"""Running an attack on many samples: in pieces, across ranks, and never doing a stored piece again."""

import inspect
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from spikeproof import progress
from spikeproof.attacks.spec import AttackSpec
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.running.pace import AttackInterrupted, Pace
from spikeproof.auditing.running.resume import Journal, attack_key, scoring_key
from spikeproof.auditing.running.scoring import Score
from spikeproof.auditing.running.worker import Piece, Worker, joined
from spikeproof.auditing.running.worst_case import WorstCase
from spikeproof.ranks import from_every_rank, rank, ranks

BATCHES_PER_REFILLED_PIECE = 4

Result = TypeVar("Result", Piece, Score)


@dataclass(frozen=True, kw_only=True)
class Outcome(Piece):
    """What one attack did to the samples `rows`: its pieces joined, without their inputs."""

    rows: Tensor
    before: Tensor  # The worst case's `correct` before the attack.
    danger_before: Tensor

    @property
    def fell(self) -> int:
        """Samples that stood until this attack. On a randomized model: that lost more than half their draws."""
        return int((self.before - self.correct > 0.5).sum())


class CutShort(AttackInterrupted):
    """The time ran out during an attack. `outcome` covers the samples that it had come to."""

    def __init__(self, label: str, outcome: Outcome) -> None:
        self.label, self.outcome = label, outcome


class Runner:
    """Scores the clean inputs, and from then on keeps the worst case and the journal up to date."""

    def __init__(self, worker: Worker, journal: Journal, pace: Pace) -> None:
        self.worker, self._journal, self._pace, started = worker, journal, pace, time.perf_counter()
        x, randomized = worker.samples.x, bool(worker.draws.attack)
        quantum = worker.interior.counts.quantum if worker.interior.counts else 0.0
        self.worst = WorstCase(x, self.score(x, "clean"), randomized, worker.seed, journal.resumed, quantum)
        pace.begin_attacks(time.perf_counter() - started)
        self.save()

    @property
    def seconds(self) -> float:
        """How long the audit has taken, with the time before it was resumed."""
        return self._journal.earlier_seconds + self._pace.seconds

    def save(self) -> None:
        self._journal.save(self.worst.inputs, self.seconds)

    def use_draws(self, draws: int) -> None:
        """From now on, average each gradient over that many."""
        self.worker = replace(self.worker, draws=self.worker.draws._replace(attack=draws))

    def score(self, x: Tensor, of: Threat | str | None = None) -> Score:
        """Score one input for each sample. The result is stored only if `of` says which inputs they are."""
        parts = torch.arange(len(x)).split(self.worker.batch_size)
        key = partial(scoring_key, of) if of else None
        pieces = self._pieces(
            Score, "scoring", key, parts, partial(self.worker.score, x, clean=of == "clean")
        )
        return joined([piece for _, piece in pieces])

    def run(self, spec: AttackSpec, rows: Tensor, threat: Threat, counts: bool = True) -> Outcome:
        """Attack the samples `rows`. A bounded attack's results enter the worst case if it `counts`."""
        worst, pieces = self.worst, []
        before = worst.correct[rows], worst.danger[rows]
        parts = rows.split(self._piece_size(spec, len(rows))) if len(rows) else ()
        work = partial(self.worker.attack, spec, threat, worst=worst.inputs.x, pace=self._pace)
        key = partial(attack_key, spec, threat, counts)
        for part, piece in self._pieces(Piece, spec.label, key, parts, work):
            if piece.cut:
                # Given more time, the audit goes on from here as if it had never been stopped.
                self.save()
                self._journal.close()
            if counts and spec.attack.bounded:
                worst.offer(part, piece.correct, piece.danger, piece.x)
            pieces.append(replace(piece, x=None))
            if piece.cut:
                raise CutShort(spec.label, _outcome(rows, before, pieces))
            if self._journal.is_due():
                self.save()
        return _outcome(rows, before, pieces)

    def _pieces(
        self,
        kind: type[Result],
        title: str,
        key: Callable[[Tensor], str] | None,
        parts: tuple[Tensor, ...],
        work: Callable[[Tensor], Result],
    ) -> Iterator[tuple[Tensor, Result]]:
        """Each rank works on one piece of a round, and every rank gets all of the round's results."""
        stored: dict[str, dict[str, Any]] = self._journal.pieces if key else {}
        with progress.track(title, sum(map(len, parts))) as advance:
            for first in range(0, len(parts), ranks()):
                round_ = {
                    key(part) if key else str(int(part[0])): part for part in parts[first : first + ranks()]
                }
                missing = [name for name in round_ if name not in stored]
                mine = {name: work(round_[name]) for name in missing[rank() :: ranks()]}
                fresh = {name: piece for done in from_every_rank(mine) for name, piece in done.items()}
                for name, part in round_.items():
                    piece = fresh.get(name) or kind(**stored[name])
                    yield part, piece
                    # Only now, so that the journal never holds a result whose inputs it lacks.
                    stored[name] = {field: getattr(piece, field) for field in _stored(kind)}
                    advance(len(part))

    def _piece_size(self, spec: AttackSpec, count: int) -> int:
        worker, rule = self.worker, spec.route.rule
        # Where results depend on the batch, the pieces must be the same for any number of ranks.
        by_batch = worker.draws.attack or worker.access(spec).draws or (rule and rule.batch_dependent)
        if by_batch or not spec.attack.refills:
            return worker.batch_size
        return min(BATCHES_PER_REFILLED_PIECE * worker.batch_size, math.ceil(count / self._journal.shares))


def _stored(kind: type[Piece | Score]) -> list[str]:
    return [
        name for name, field in inspect.signature(kind).parameters.items() if field.default is field.empty
    ]


def _outcome(rows: Tensor, before: tuple[Tensor, Tensor], pieces: list[Piece]) -> Outcome:
    """Of the first of `rows`, as many as the pieces cover."""
    reached = sum(len(piece.correct) for piece in pieces)
    found: dict[str, Any] = {
        name: torch.cat([getattr(piece, name) for piece in pieces] or [before[0]]) for name in _stored(Piece)
    }
    return Outcome(
        rows=rows[:reached], before=before[0][:reached], danger_before=before[1][:reached], **found
    )
