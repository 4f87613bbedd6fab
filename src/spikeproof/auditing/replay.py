"""Making sure that a stored audit is still about this model, before it is read back or resumed.

A fingerprint sees weights and options, but not an imported module or an attribute in memory. So the model
answers again for the stored inputs, clean and adversarial. An edit may leave those answers alone, so it
also answers for a random input near each sample, and the audit's first, short attacks run once more.
"""

import math
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from spikeproof import progress, seeds, usercode
from spikeproof.attacks.spec import AttackSpec
from spikeproof.auditing.result import ADVICE, AuditResult
from spikeproof.auditing.running.resume import Journal, attack_key, batch_size_in, fingerprint_in, scoring_key
from spikeproof.auditing.running.scoring import mean
from spikeproof.auditing.running.worker import Piece, Worker, joined
from spikeproof.auditing.schedule import literature
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.ranks import on_first_rank
from spikeproof.records.audit import read_audit
from spikeproof.records.folders import HoldsOtherWork

ANSWERS = "answers"
# With the same arithmetic every value must repeat. With another, rounding flips a spike here and there.
TOLERANCE, MEAN_TOLERANCE, FLIPPED_SHARE = 1e-4, 0.02, 0.05
SHORT_ATTACK_PASSES, LONG_ATTACK_SAMPLES = 32, 16
PLACES = {
    "clean": "the clean inputs",
    "nearby": "inputs near the clean ones",
    "worst": "the adversarial inputs",
}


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


def read_back(out: Path, case: Case, worker: Worker, findings: Findings) -> AuditResult:
    """The finished audit in `out`, if the model still bears it out."""
    result = AuditResult.read(out)
    if change := on_first_rank(lambda: _Replay(worker, case, findings, result._answers).finished(result)):
        raise HoldsOtherWork(f"{out} holds an audit of another model. {change} {ADVICE}")
    progress.say(f"{out} already holds this audit.")
    return result


def open_journal(
    out: Path | None, fingerprint: str, case: Case, worker: Worker, findings: Findings, overwrite: bool
) -> Journal:
    """The work that `out` holds of this audit, if the model still bears it out."""
    journal = Journal.read(out, fingerprint)
    if out is not None and journal.resumed and (begun := batch_size_in(out)) not in (0, worker.batch_size):
        if not overwrite:
            raise HoldsOtherWork(f"{out} holds an audit that began at a batch size of {begun}. {ADVICE}")
        journal = Journal(out, fingerprint)
    if journal.resumed:
        change = _Replay(worker, case, findings, journal.pieces.get(ANSWERS, {})).unfinished(journal)
        if change and not overwrite:
            raise HoldsOtherWork(f"{out} holds an unfinished audit of another model. {change} {ADVICE}")
        journal = Journal(out, fingerprint) if change else journal
    journal.batch_size = worker.batch_size
    if out is not None and ANSWERS not in journal.pieces:
        journal.pieces[ANSWERS] = take_answers(worker, case)
    return journal


def take_answers(worker: Worker, case: Case, worst: Tensor | None = None) -> Piece:
    """What a later replay compares with: for each input, one number that depends on every logit."""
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
    return {**answers, "arithmetic": _arithmetic(worker)}


class _Replay:
    """Compares the model with what an audit stored. Each comparison gives a sentence on what differs, or None."""

    def __init__(self, worker: Worker, case: Case, findings: Findings, answers: Piece) -> None:
        self._worker, self._case, self._findings, self._answers = worker, case, findings, answers
        self._exact = answers["arithmetic"].equal(_arithmetic(worker)) if answers else not case.built_in
        # No seed fixes such noise, or another device draws it differently. Only accuracies can be compared.
        self._noisy = findings.randomized and not (findings.holdable and self._exact)

    def finished(self, result: AuditResult) -> str | None:
        record, findings = result.record, self._findings
        if record.randomized != findings.randomized:
            return f"The model is now {'' if findings.randomized else 'no longer '}randomized."
        if record.trusted and (failed := [check.name for check in findings.checks if check.in_doubt]):
            return f"The model now fails the check {failed[0]}."
        if record.trusted and (now := findings.layers.swapped) > (then := record.spiking_layers.swapped):
            return f"The audit now reaches {now} spiking layers, where it reached {then}."
        worst = torch.from_numpy(result.adversarial.x)
        return self._other_answers(worst) or self._other_scores(result) or self._other_attacks(result)

    def unfinished(self, journal: Journal) -> str | None:
        """Also gives the journal's inputs their danger, where it was not stored."""
        worker, threat = self._worker, self._case.plan.threats[0]
        if changed := self._other_answers():
            return changed
        clean = self._score(worker.samples.x)
        for rows in _batches(worker):
            stored = journal.pieces.get(scoring_key("clean", rows))
            if stored and self._other_results(stored, {name: values[rows] for name, values in clean.items()}):
                return f"The model now gives other logits on {PLACES['clean']}."
        rows = self._everyone(clean["correct"])[: worker.batch_size]
        for spec, _ in self._first_attacks():
            stored = journal.pieces.get(attack_key(spec, threat, True, rows))
            if stored and stored["forward"].max() <= SHORT_ATTACK_PASSES:
                gap = (stored["correct"] - worker.attack(spec, threat, rows)["correct"]).sum().abs()
                if gap > self._chance(len(rows)):
                    return f"{spec.label} now has another result."
        return self._other_worst(journal)

    def _other_answers(self, worst: Tensor | None = None) -> str | None:
        now = take_answers(self._worker, self._case, worst) if self._answers and not self._noisy else {}
        for name, place in PLACES.items():
            if name in now and name in self._answers and _moved(self._answers[name], now[name], self._exact):
                return f"The model now gives other logits on {place}."
        return None

    def _other_results(self, stored: Piece, now: Piece) -> bool:
        if self._noisy:
            return self._other_accuracy(mean(stored["correct"]), now["correct"])
        return _moved(stored["danger"], now["danger"], self._exact)

    def _other_accuracy(self, stored: float, correct: Tensor) -> bool:
        """Whether the accuracy differs by more than four of the standard deviations that draws can cause."""
        return abs(stored - mean(correct)) > 4 * math.sqrt(0.5 / len(correct) / self._worker.draws.scoring)

    def _other_scores(self, result: AuditResult) -> str | None:
        saved, record = result.adversarial, result.record
        allowed = 0 if self._exact else 1 + FLIPPED_SHARE * record.samples
        for name, x, prediction, stored in (
            ("clean", saved.x_clean, saved.prediction_clean, record.clean),
            ("worst", saved.x, saved.prediction, record.robust),
        ):
            now = self._score(torch.from_numpy(x))
            changed = int((now["prediction"].numpy() != prediction).sum())
            if self._other_accuracy(stored.accuracy, now["correct"]) if self._noisy else changed > allowed:
                return f"The model now gives other answers on {changed} of {PLACES[name]}."
        return None

    def _other_attacks(self, result: AuditResult) -> str | None:
        worker, saved, threat = self._worker, result.adversarial, self._case.plan.threats[-1]
        right = torch.from_numpy(saved.prediction_clean == saved.y)
        standing, everyone = torch.from_numpy(saved.prediction == saved.y), self._everyone(right)
        records = {(attack.name, str(attack.role)): attack for attack in result.record.attacks}
        for spec, role in self._first_attacks() if len(everyone) else ():
            stored = records.get((spec.label, role))
            if stored is None or stored.forward > SHORT_ATTACK_PASSES * stored.attacked:
                if usercode.is_reference(spec.name) and self._breaks_more(spec, right & standing):
                    return f"{spec.label} now breaks samples that withstood it."
                continue
            pieces = [worker.attack(spec, threat, rows) for rows in everyone.split(worker.batch_size)]
            broken = (torch.cat([piece["correct"] for piece in pieces]) <= 0.5) & right[everyone]
            refuted = self._exact and not self._findings.randomized and (broken & standing[everyone]).any()
            if refuted or abs(int(broken.sum()) - stored.broken) > self._chance(len(everyone)):
                return f"{spec.label} now breaks {int(broken.sum())} samples, where it broke {stored.broken}."
        return None

    def _breaks_more(self, spec: AttackSpec, survived: Tensor) -> bool:
        """A user's attack may have been improved in a module that it imports. A long one gets a few survivors."""
        rows = survived.nonzero()[: min(LONG_ATTACK_SAMPLES, self._worker.batch_size), 0]
        if self._findings.randomized or not len(rows):
            return False
        return bool((self._worker.attack(spec, self._case.plan.threats[-1], rows)["correct"] <= 0.5).any())

    def _other_worst(self, journal: Journal) -> str | None:
        assert journal.resumed is not None
        worker, (x, stored) = self._worker, journal.resumed
        seed = seeds.derive(worker.seed, ANSWERS)
        now = torch.cat([worker.judge(*worker.batch(x, rows), seed).danger for rows in _batches(worker)])
        if stored.isnan().any():
            untouched = (x == worker.samples.x).flatten(1).all(1)
            stored.copy_(now.masked_fill(untouched & self._findings.randomized, -torch.inf))
            # The journal does not say which piece each input came from, but some piece must hold its danger.
            known = torch.cat([now[untouched], *(piece["danger"] for piece in journal.pieces.values())])
            stored = torch.stack([known[(known - danger).abs().argmin()] for danger in now])
        # These inputs were judged in other batches, and on other draws.
        if self._findings.randomized or not _moved(stored, now, exact=False):
            return None
        return f"The model now gives other logits on {PLACES['worst']}."

    def _first_attacks(self) -> Iterator[tuple[AttackSpec, str]]:
        """Those that ran on every sample, batch by batch. Where the fingerprint covers all the code, none."""
        plan = self._case.plan
        for role, specs in (("named", plan.named), ("literature", literature(plan))):
            for spec in specs:
                if spec.attack.bounded and not (spec.attack.refills or self._case.built_in):
                    yield spec, role

    def _chance(self, count: int) -> float:
        """By how many of `count` samples two runs of one attack on one model may differ."""
        return 2 * math.sqrt(count) if self._findings.randomized else max(2, FLIPPED_SHARE * count)

    def _everyone(self, correct: Tensor) -> Tensor:
        return torch.arange(len(correct)) if self._findings.randomized else correct.nonzero()[:, 0]

    def _score(self, x: Tensor) -> Piece:
        return joined([self._worker.score(x, rows) for rows in _batches(self._worker)])


def _batches(worker: Worker) -> tuple[Tensor, ...]:
    return torch.arange(len(worker.samples.y)).split(worker.batch_size)


def _moved(stored: Tensor, now: Tensor, exact: bool) -> bool:
    gap, size = (now - stored).abs(), stored.abs()
    return bool(gap.max() > TOLERANCE * size.max() if exact else gap.mean() > MEAN_TOLERANCE * size.mean())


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
