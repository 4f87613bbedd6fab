"""Carrying out an audit, from the first look at the model to the record."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch

from spikeproof import progress
from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.state import Snapshot
from spikeproof.adapters.wrapped import Wrapped, first_tensor
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.folder import ADVICE, holds_finished
from spikeproof.auditing.record import Ending, conclude
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.running.replay import ANSWERS, Replay, take_answers
from spikeproof.auditing.running.resume import Journal
from spikeproof.auditing.running.runner import Runner
from spikeproof.auditing.running.scoring import mean
from spikeproof.auditing.running.worker import Draws, Worker
from spikeproof.auditing.schedule import schedule
from spikeproof.auditing.setup.case import Case, model_hash
from spikeproof.auditing.setup.preflight import Findings, inspect_model, inspect_predictions, spread
from spikeproof.auditing.setup.refusals import refuse_misfits
from spikeproof.devices import repeatable_convolutions
from spikeproof.models.twin import relu_twin
from spikeproof.ranks import on_first_rank
from spikeproof.records.folders import HoldsOtherWork, working_in

PREFLIGHT_SAMPLES = 16

Sources = dict[str, tuple[Wrapped, Findings]]


def conduct(case: Case, out: Path | None = None, overwrite: bool = False) -> AuditResult:
    """With `out`, the audit is saved there, resumes from there, and is not run again once it is finished."""
    fingerprint, started = case.fingerprint(), time.perf_counter()
    finished = out is not None and on_first_rank(lambda: holds_finished(out, fingerprint, overwrite))
    with repeatable_convolutions(full_precision=True), ExitStack() as lock:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            model, findings, sources = _inspect(case, stack)
            worker = _worker(case, model, findings, sources)
            if out is not None and finished:
                return _read_back(out, case, worker, findings)
            if out is not None:
                on_first_rank(lambda: lock.enter_context(working_in(out)))
            journal = on_first_rank(lambda: _journal(out, fingerprint, case, worker, findings, overwrite))
            runner = Runner(worker, journal)
            stack.callback(runner.save)
            endings = [_attack(case, runner, findings, threat) for threat in case.plan.threats]
            record, adversarial = conclude(case, runner, findings, endings)
            answers = take_answers(worker, case, runner.worst.inputs.x)
        record.fingerprint, record.seconds = fingerprint, round(time.perf_counter() - started, 3)
        record.subject.model_hash = model_hash(case.adapter.model)
        result = AuditResult(record, adversarial, case.run, answers)
        if out is not None:
            on_first_rank(lambda: result.save(out, overwrite=True))
    return result


def _read_back(out: Path, case: Case, worker: Worker, findings: Findings) -> AuditResult:
    result = AuditResult.read(out)
    if change := on_first_rank(lambda: Replay(worker, case, findings, result._answers).finished(result)):
        raise HoldsOtherWork(f"{out} holds an audit of another model. {change} {ADVICE}")
    progress.say(f"{out} already holds this audit.")
    return result


def _journal(
    out: Path | None, fingerprint: str, case: Case, worker: Worker, findings: Findings, overwrite: bool
) -> Journal:
    """The work that `out` holds of this audit, if the model still bears it out."""
    journal = Journal.read(out, fingerprint)
    if journal.resumed:
        change = Replay(worker, case, findings, journal.pieces.get(ANSWERS, {})).unfinished(journal)
        if change and not overwrite:
            raise HoldsOtherWork(f"{out} holds an unfinished audit of another model. {change} {ADVICE}")
        journal = Journal(out, fingerprint) if change else journal
    if out is not None and ANSWERS not in journal.pieces:
        journal.pieces[ANSWERS] = take_answers(worker, case)
    return journal


def _inspect(case: Case, stack: ExitStack) -> tuple[Wrapped, Findings, Sources]:
    """Prepare the model and its stand-ins for as long as `stack` lasts, and look at each."""
    samples, options = case.samples, case.plan.options
    device = first_tensor(case.adapter.model).device
    few = spread(len(samples.y), min(PREFLIGHT_SAMPLES, options.batch_size))
    classes = len(case.subject.classes)

    def inspected(adapter: Adapter) -> tuple[Wrapped, Findings]:
        x, y = samples.x[few].to(device), samples.y[few].to(device)
        model = Wrapped(adapter)
        with torch.enable_grad():
            stack.enter_context(adapter.prepared(x.to(model.dtype), options.batch_size, classes))
        snapshot = Snapshot(adapter.model)
        stack.callback(snapshot.rewind)
        findings = inspect_model(model, x, y, snapshot)
        if adapter is case.adapter:
            findings = inspect_predictions(model, findings, samples.x, samples.y, classes, options.batch_size)
        return model, on_first_rank(lambda: findings)

    # A copy could not be driven as another library's model is, so only a plain adapter gets a twin.
    twin = relu_twin(case.adapter.model) if type(case.adapter) is Adapter else None
    model, findings = inspected(case.adapter)
    stand_ins = {"source": case.source, "twin": None if twin is None else Adapter(twin)}
    sources = {name: inspected(adapter) for name, adapter in stand_ins.items() if adapter is not None}
    refuse_misfits(case, findings, {name: found for name, (_, found) in sources.items()})
    return model, findings, sources


def _worker(case: Case, model: Wrapped, findings: Findings, sources: Sources) -> Worker:
    options, level = case.plan.options, LEVELS[case.plan.level or "standard"]
    draws = Draws(options.draws or level.ladder[-1], level.choosing_draws, level.scoring_draws)
    others = {name: (source, found.randomized) for name, (source, found) in sources.items()}
    used = draws if findings.randomized else Draws()
    return Worker(model, others, case.samples, used, options.seed, findings.batch_size)


def _attack(case: Case, runner: Runner, findings: Findings, threat: Threat) -> Ending:
    plan, worst = case.plan, runner.worst
    cascade = Cascade(runner, threat, LEVELS[plan.level or "standard"], findings)
    clean = mean(worst.clean.correct)
    progress.say(f"Auditing {case.subject.model} at {threat.norm} ε = {threat.eps:.4g}: {clean:.1%} clean")
    for task in schedule(plan, cascade):
        task(cascade)
    if threat is plan.threats[-1]:
        final = runner.score(worst.inputs.x)
        return Ending(cascade, final.correct, final.prediction)
    return Ending(
        cascade,
        runner.score(worst.inputs.x, threat).correct if findings.randomized else worst.correct.clone(),
    )
