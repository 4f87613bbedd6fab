"""Making sure that a stored audit is still about this model, before it is read back or resumed.

A fingerprint sees weights and options, but not an imported module or an attribute in memory. So an audit
stores the model's logits on the clean inputs, on a random input near each, and on the adversarial ones, and
the model must give them again.
"""

import math
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from spikeproof import progress, seeds, usercode
from spikeproof.auditing.result import ADVICE, AuditResult
from spikeproof.auditing.running.resume import Journal, batch_size_in, fingerprint_in, scoring_key
from spikeproof.auditing.running.scoring import Score, mean
from spikeproof.auditing.running.worker import Worker, joined
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.errors import InputError
from spikeproof.ranks import on_first_rank
from spikeproof.records.audit import ADVERSARIAL, REPORT, read_audit
from spikeproof.records.folders import HoldsOtherWork

ANSWERS = "answers"
# With the same arithmetic every value must repeat. With another, rounding flips a spike here and there.
TOLERANCE, MEAN_TOLERANCE, FLIPPED_SHARE = 1e-4, 0.02, 0.05
PLACES = {
    "clean": "the clean inputs",
    "nearby": "inputs near the clean ones",
    "worst": "the adversarial inputs",
}

Answers = dict[str, Tensor]


def known_by(out: Path, case: Case, known: list[str]) -> str:
    """The fingerprint under which `out` holds this audit, which an earlier release made in another way."""
    try:
        record = read_audit(out)
    except InputError:
        stored, earlier_hash = fingerprint_in(out), None
    else:
        whole = record.complete and all((out / name).is_file() for name in (ADVERSARIAL, REPORT))
        earlier = whole and record.version != version("spikeproof")
        stored, earlier_hash = record.fingerprint, record.subject.model_hash if earlier else None
    # Another release may build the same network from other modules. `read_back` then needs its very logits.
    rebuilt = [case.fingerprint(earlier_hash)] if earlier_hash else []
    return stored if stored in known + rebuilt else known[0]


def settled_batch_size(out: Path | None, fingerprint: str, case: Case, finished: bool) -> int | None:
    """The user's batch size, or the one that `out` was begun with, which no fingerprint sees. Else None."""
    options = case.plan.options
    if out is not None and finished:
        return read_audit(out).batch_size or options.batch_size
    if "batch_size" in options.model_fields_set:
        return options.batch_size
    if out is not None and fingerprint_in(out) == fingerprint:
        return batch_size_in(out) or options.batch_size
    return None


def read_back(out: Path, case: Case, worker: Worker, findings: Findings, known: list[str]) -> AuditResult:
    """The finished audit in `out`, if the model still bears it out. `known` are the case's fingerprints."""
    result = AuditResult.read(out)
    comparison = _Comparison(worker, case, findings, result._answers)
    if change := on_first_rank(lambda: comparison.finished(result, result.record.fingerprint in known)):
        raise HoldsOtherWork(f"{out} holds an audit of another model. {change} {ADVICE}")
    progress.say(f"{out} already holds this audit.")
    subject, names = result.record.subject, case.subject.classes
    if subject.classes[: len(names)] != names:  # The same samples and labels, under new names.
        subject.classes[: len(names)] = names
        on_first_rank(lambda: result.save(out, overwrite=True))
    return result


def open_journal(
    out: Path | None, fingerprint: str, case: Case, worker: Worker, findings: Findings, overwrite: bool
) -> Journal:
    """The work that `out` holds of this audit, if the model still bears it out."""
    journal = Journal.read(out, fingerprint)
    if journal.resumed:
        if journal.batch_size != worker.batch_size:
            problem = f"an audit that began at a batch size of {journal.batch_size}."
        else:
            change = _Comparison(worker, case, findings, journal.pieces[ANSWERS]).unfinished(journal)
            problem = f"an unfinished audit of another model. {change}" if change else ""
        if not problem:
            return journal
        if not overwrite:
            raise HoldsOtherWork(f"{out} holds {problem} {ADVICE}")
    pieces = {} if out is None else {ANSWERS: take_answers(worker, case)}
    return Journal(out, fingerprint, pieces, batch_size=worker.batch_size)


def take_answers(worker: Worker, case: Case, worst: Tensor | None = None) -> Answers:
    """For each input, one number that depends on every logit. Hashes of the arithmetic and the user's attacks."""
    x, threat, generator = case.samples.x, case.plan.threats[-1], seeds.generator(worker.seed, ANSWERS)
    inputs: dict[str, Callable[[Tensor], Tensor]] = {
        "clean": lambda rows: x[rows],
        "nearby": lambda rows: threat.random_start(x[rows], generator),
        **({} if worst is None else {"worst": lambda rows: worst[rows]}),
    }

    def answer(batch: Tensor) -> Tensor:
        with worker.model.draw(seeds.derive(worker.seed, ANSWERS)):
            logits = worker.model.deployed(batch.to(worker.model.device)).cpu().double()
        weights = 1 + torch.rand(logits.shape[1], dtype=torch.float64, generator=seeds.generator(ANSWERS))
        return (logits.nan_to_num(0.0, 0.0, 0.0) * weights).sum(1)

    answers = {
        name: torch.cat([answer(take(rows)) for rows in _batches(worker)]) for name, take in inputs.items()
    }
    own = [spec.name for spec in case.plan.named if usercode.is_reference(spec.name)]
    attacks = seeds.derive(*(source for name in own for source in usercode.imported_sources(name)))
    return {**answers, "arithmetic": _arithmetic(worker), "attacks": torch.tensor([attacks])}


class _Comparison:
    """Compares the model with what an audit stored. Each method gives a sentence on what differs, or None."""

    def __init__(self, worker: Worker, case: Case, findings: Findings, answers: Answers) -> None:
        self._worker, self._case, self._findings, self._answers = worker, case, findings, answers
        self._exact = "arithmetic" in answers and answers["arithmetic"].equal(_arithmetic(worker))
        # No seed fixes such noise, or another device draws it differently. Only accuracies can be compared.
        self._noisy = findings.randomized and not (findings.holdable and self._exact)

    def finished(self, result: AuditResult, same_weights: bool) -> str | None:
        record, saved, findings = result.record, result.adversarial, self._findings
        if record.randomized != findings.randomized:
            return f"The model is now {'' if findings.randomized else 'no longer '}randomized."
        if record.trusted and (failed := [check.name for check in findings.checks if check.in_doubt]):
            return f"The model now fails the check {failed[0]}."
        if record.trusted and (now := findings.layers.swapped) > (then := record.spiking_layers.swapped):
            return f"The audit now reaches {now} spiking layers, where it reached {then}."
        if not same_weights:
            if self._noisy or not self._answers:
                return "Its weights are not the same."
            self._exact = True
        worst = self._case.spec.from_taken(torch.from_numpy(saved.x))
        return (
            self._other_answers(worst)
            or self._other_scores(
                "clean", self._case.samples.x, record.clean.accuracy, saved.prediction_clean
            )
            or self._other_scores("worst", worst, record.robust.accuracy, saved.prediction)
        )

    def unfinished(self, journal: Journal) -> str | None:
        clean = joined(
            [Score(**journal.pieces[scoring_key("clean", rows)]) for rows in _batches(self._worker)]
        )
        return self._other_answers() or self._other_scores(
            "clean", self._case.samples.x, mean(clean.correct), clean.prediction
        )

    def _other_answers(self, worst: Tensor | None = None) -> str | None:
        stored, now = self._answers, take_answers(self._worker, self._case, worst)
        if not stored.get("attacks", now["attacks"]).equal(now["attacks"]):
            return "A module that your attack imports has changed."
        for name in () if self._noisy else (name for name in PLACES if name in stored and name in now):
            gap, size = (now[name] - stored[name]).abs(), stored[name].abs()
            if (
                gap.max() > TOLERANCE * size.max()
                if self._exact
                else gap.mean() > MEAN_TOLERANCE * size.mean()
            ):
                return f"The model now gives other logits on {PLACES[name]}."
        return None

    def _other_scores(self, name: str, x: Tensor, accuracy: float, prediction: ArrayLike) -> str | None:
        now = joined([self._worker.score(x, rows, clean=name == "clean") for rows in _batches(self._worker)])
        changed = int((now.prediction != torch.as_tensor(prediction)).sum())
        if self._noisy:  # Four of the standard deviations that draws can cause.
            other = abs(accuracy - mean(now.correct)) > 4 * math.sqrt(
                0.5 / len(x) / self._worker.draws.scoring
            )
        else:
            other = changed > (0 if self._exact else 1 + FLIPPED_SHARE * len(x))
        return f"The model now gives other answers on {changed} of {PLACES[name]}." if other else None


def _batches(worker: Worker) -> tuple[Tensor, ...]:
    return torch.arange(len(worker.samples.y)).split(worker.batch_size)


def _arithmetic(worker: Worker) -> Tensor:
    """A hash of what decides the rounding."""
    device = worker.model.device
    processor = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    parts = (version("spikeproof"), str(torch.__version__), device.type, processor, torch.get_num_threads())
    return torch.tensor([seeds.derive(*parts, worker.model.kernel())])
