"""Carrying out an audit, from the first look at the model to the record."""

import time
from contextlib import ExitStack
from pathlib import Path

import torch

from spikeproof import progress
from spikeproof.attacks.threat import Threat
from spikeproof.auditing.adapter import Adapter
from spikeproof.auditing.campaign import Campaign
from spikeproof.auditing.cascade import Course, run_level, run_named
from spikeproof.auditing.case import Case, model_hash
from spikeproof.auditing.conclusion import Ended, conclude
from spikeproof.auditing.escalation import check_named_attacks
from spikeproof.auditing.folder import holds_finished
from spikeproof.auditing.journal import Journal
from spikeproof.auditing.levels import LEVELS
from spikeproof.auditing.preflight import Findings, inspect_model, inspect_predictions, spread
from spikeproof.auditing.refusals import refuse_misfits
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.runner import Draws, Runner
from spikeproof.auditing.scoring import mean
from spikeproof.auditing.state import Snapshot
from spikeproof.auditing.wrapped import Wrapped, first_tensor
from spikeproof.devices import repeatable_convolutions
from spikeproof.models.twin import relu_twin
from spikeproof.records.folders import working_in
from spikeproof.training.ranks import on_first_rank

PREFLIGHT_SAMPLES = 16

Sources = dict[str, tuple[Wrapped, Findings]]


def conduct(case: Case, out: Path | None = None, overwrite: bool = False) -> AuditResult:
    """With `out`, the audit is saved there, resumes from there, and is not run again once it is finished."""
    fingerprint = case.fingerprint()
    if out is not None and on_first_rank(lambda: holds_finished(out, fingerprint, overwrite)):
        progress.say(f"{out} already holds this audit.")
        return AuditResult.read(out)
    started = time.perf_counter()
    with repeatable_convolutions(full_precision=True), ExitStack() as lock:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            model, findings, sources = _inspect(case, stack)
            if out is not None:
                on_first_rank(lambda: lock.enter_context(working_in(out)))
            runner = _runner(case, model, findings, sources, Journal(case.samples.x, out, fingerprint))
            stack.callback(runner.journal.save)
            campaigns = [_attack(case, runner, findings, threat) for threat in case.plan.threats]
            record, adversarial = conclude(case, runner, findings, campaigns)
        record.fingerprint, record.seconds = fingerprint, round(time.perf_counter() - started, 3)
        record.subject.model_hash = model_hash(case.adapter.model)
        result = AuditResult(record, adversarial, case.run)
        if out is not None:
            on_first_rank(lambda: result.save(out, overwrite=True))
    return result


def _inspect(case: Case, stack: ExitStack) -> tuple[Wrapped, Findings, Sources]:
    """Prepare the model and its stand-ins for as long as `stack` lasts, and look at each."""
    samples, options = case.samples, case.plan.options
    device = first_tensor(case.adapter.model).device
    few = spread(len(samples.y), min(PREFLIGHT_SAMPLES, options.batch_size))
    classes = len(case.subject.classes) or int(samples.y.max()) + 1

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


def _runner(case: Case, model: Wrapped, findings: Findings, sources: Sources, journal: Journal) -> Runner:
    options, level = case.plan.options, LEVELS[case.plan.level or "standard"]
    draws = Draws(options.draws or level.ladder[-1], level.choosing_draws, level.scoring_draws)
    stand_ins = {name: (source, found.randomized) for name, (source, found) in sources.items()}
    used = draws if findings.randomized else Draws()
    return Runner(model, stand_ins, case.samples, journal, used, options.seed, findings.batch_size)


def _attack(case: Case, runner: Runner, findings: Findings, threat: Threat) -> Ended:
    """The campaign at one ε, which starts from the survivors of the one before."""
    plan = case.plan
    campaign = Campaign(runner, threat, LEVELS[plan.level or "standard"], findings)
    clean = mean(runner.clean.correct)
    progress.say(f"Auditing {case.subject.model} at {threat.norm} ε = {threat.eps:.4g}: {clean:.1%} clean")
    run_named(campaign, plan.named)
    course = run_level(campaign) if plan.level else Course([check_named_attacks(campaign)])
    if findings.randomized or threat is plan.threats[-1]:
        return Ended(campaign, course, runner.score(runner.journal.worst, threat).correct)
    return Ended(campaign, course, runner.ledger.correct.clone())
