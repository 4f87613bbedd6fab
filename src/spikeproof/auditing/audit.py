"""Carrying out an audit, from the first look at the model to the record."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch

from spikeproof import progress
from spikeproof.adapters.adapter import Adapter
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.record import Ending, conclude
from spikeproof.auditing.replay import open_journal, read_back, take_answers
from spikeproof.auditing.result import AuditResult, holds_finished
from spikeproof.auditing.running.runner import Runner
from spikeproof.auditing.running.scoring import mean
from spikeproof.auditing.running.worker import Draws, Worker
from spikeproof.auditing.schedule import schedule
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.inspection import Sources, inspect_case
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.devices import repeatable_convolutions
from spikeproof.hashing import model_hash
from spikeproof.ranks import on_first_rank
from spikeproof.records.folders import working_in


def conduct(case: Case, out: Path | None = None, overwrite: bool = False) -> AuditResult:
    """With `out`, the audit is saved there, resumes from there, and is not run again once it is finished."""
    fingerprint, started = case.fingerprint(), time.perf_counter()
    finished = out is not None and on_first_rank(lambda: holds_finished(out, fingerprint, overwrite))
    with repeatable_convolutions(full_precision=True), ExitStack() as lock:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            model, findings, sources = inspect_case(case, stack)
            worker = _worker(case, model, findings, sources)
            if out is not None and finished:
                return read_back(out, case, worker, findings)
            if out is not None:
                on_first_rank(lambda: lock.enter_context(working_in(out)))
            journal = on_first_rank(lambda: open_journal(out, fingerprint, case, worker, findings, overwrite))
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


def _worker(case: Case, model: Adapter, findings: Findings, sources: Sources) -> Worker:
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
