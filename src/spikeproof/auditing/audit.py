"""Carrying out an audit, from the first look at the model to the record."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from spikeproof import progress
from spikeproof.adapters.adapter import Adapter
from spikeproof.auditing.cascade.certificates import put_to_the_test
from spikeproof.auditing.cascade.levels import level_named
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.checks.state import after_attacks
from spikeproof.auditing.record import TIME_LIMIT, Ending, conclude
from spikeproof.auditing.result import AuditResult, holds_finished
from spikeproof.auditing.running.captured import with_captures
from spikeproof.auditing.running.pace import Pace
from spikeproof.auditing.running.runner import CutShort, Runner
from spikeproof.auditing.running.scoring import mean
from spikeproof.auditing.running.worker import Draws, Worker
from spikeproof.auditing.schedule import Task, schedule
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.inspection import PREFLIGHT_SAMPLES, Sources, inspect_case
from spikeproof.auditing.setup.looking_inside import crowd_for, interior_of, past_the_encoder
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.auditing.stored import known_by, open_journal, read_back, settled_batch_size, take_answers
from spikeproof.devices import repeatable_convolutions
from spikeproof.hashing import model_hash
from spikeproof.ranks import on_first_rank
from spikeproof.records.audit import Check
from spikeproof.records.folders import working_in


def conduct(case: Case, out: Path | None = None, overwrite: bool = False) -> AuditResult:
    """With `out`, the audit is saved there, resumes from there, and is not run again once it is finished."""
    known = case.fingerprints()
    fingerprint = known[0]
    finished = out is not None and on_first_rank(
        lambda: holds_finished(out, known_by(out, case, known), overwrite)
    )
    batch_size = on_first_rank(lambda: settled_batch_size(out, fingerprint, case, finished))
    with repeatable_convolutions(full_precision=True), ExitStack() as lock:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            pace = Pace(case.plan.options.minutes)
            model, findings, sources = inspect_case(case, stack, batch_size)
            worker = _worker(case, model, findings, sources, stack)
            if case.plan.level:
                findings = past_the_encoder(findings, model, worker.interior)
            if out is not None and finished:
                return read_back(out, case, worker, findings, known)
            if out is not None:
                on_first_rank(lambda: lock.enter_context(working_in(out)))
            journal = on_first_rank(lambda: open_journal(out, fingerprint, case, worker, findings, overwrite))
            runner = Runner(worker, journal, pace)
            stack.callback(runner.save)
            before = _witness(case, model, findings)
            endings = _attack(case, runner, findings, pace)
            if findings.holdable:
                checks = after_attacks(findings.checks, before, _witness(case, model, findings))
                findings = replace(findings, checks=checks)
            record, adversarial = conclude(case, runner, findings, endings)
            answers = take_answers(worker, case, runner.worst.inputs.x)
        record.fingerprint, record.seconds = fingerprint, round(runner.seconds, 3)
        record.subject.model_hash = model_hash(case.adapter.model)
        result = AuditResult(record, adversarial, case.run, answers)
        if out is not None:
            on_first_rank(lambda: result.save(out, overwrite=True))
    return result


def _witness(case: Case, model: Adapter, findings: Findings) -> torch.Tensor:
    """The logits of a few clean inputs, under a draw that is always the same."""
    return model.logits(case.samples.x[: min(PREFLIGHT_SAMPLES, findings.batch_size)].to(model.device))


def _worker(case: Case, model: Adapter, findings: Findings, sources: Sources, stack: ExitStack) -> Worker:
    options, level = case.plan.options, level_named(case.plan.level)
    draws = Draws(options.draws or level.ladder[-1], level.choosing_draws, level.scoring_draws)
    others = {name: (source, found.randomized) for name, (source, found) in sources.items()}
    used = draws if findings.randomized else Draws()
    itself, captured = model.without_copies(), with_captures(model, findings, stack)
    interior = on_first_rank(lambda: interior_of(case, itself, findings))
    crowd = on_first_rank(lambda: crowd_for(case, itself, findings, interior))
    return Worker(
        captured, others, case.samples, used, options.seed, findings.batch_size, itself, interior, crowd
    )


def _attack(case: Case, runner: Runner, findings: Findings, pace: Pace) -> list[Ending]:
    """Run the cascade at each ε, from the smallest up."""
    plan, worst, endings = case.plan, runner.worst, list[Ending]()
    for threat in plan.threats:
        clean, later = mean(worst.clean.correct), len(plan.threats) - len(endings) - 1
        progress.say(
            f"Auditing {case.subject.model} at {threat.norm} ε = {threat.eps:.4g}: {clean:.1%} clean"
        )
        cascade = Cascade(runner, threat, level_named(plan.level), findings)
        pace.begin_eps(1 + later)
        _work_through(list(schedule(plan, cascade, endings[-1].cascade if endings else None)), cascade)
        if later and not findings.randomized:
            endings.append(Ending(cascade, worst.correct.clone()))
        else:
            scored = runner.score(worst.inputs.x, threat if later else None)
            endings.append(Ending(cascade, scored.correct, scored.prediction))
        put_to_the_test(cascade, endings[-1].correct)
    return endings


def _work_through(tasks: list[Task], cascade: Cascade) -> None:
    try:
        with progress.track("Steps of the audit", len(tasks), even=False) as advance:
            for task in tasks:
                task(cascade)
                advance(1)
    except CutShort as cut:
        detail = f"The time ran out during {cut.label}, so the later attacks and checks did not run."
        remedy = "Give the same command with more --minutes, or with none, and the audit goes on from there."
        cascade.add_check(Check(name=TIME_LIMIT, passed=False, detail=detail, remedy=remedy))
