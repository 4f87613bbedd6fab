"""Turning the campaigns at each ε into the audit's record."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.threat import Threat
from spikeproof.auditing import randomized
from spikeproof.auditing.campaign import Campaign
from spikeproof.auditing.cascade import LITERATURE, Course
from spikeproof.auditing.case import Case
from spikeproof.auditing.options import DEFAULT_EPS
from spikeproof.auditing.preflight import Findings, attacked_ties
from spikeproof.auditing.runner import Runner
from spikeproof.auditing.scoring import mean, wilson
from spikeproof.data.hashing import digest
from spikeproof.devices import ranks
from spikeproof.records.audit import (
    Adversarial,
    AttackRecord,
    AuditRecord,
    Check,
    ClassAccuracy,
    CurvePoint,
    ThreatRecord,
)


class Ended(NamedTuple):
    campaign: Campaign
    course: Course
    correct: Tensor  # [N], after the campaign.


def conclude(
    case: Case, runner: Runner, findings: Findings, campaigns: list[Ended]
) -> tuple[AuditRecord, Adversarial]:
    samples, plan, adapter = case.samples, case.plan, case.adapter
    curve = _curve(campaigns, findings, runner.draws.scoring)
    last = campaigns[-1].campaign
    checks = findings.checks + _merged_checks(campaigns)
    autocast = torch.is_autocast_enabled(adapter.device.type)
    precision = torch.get_autocast_dtype(adapter.device.type) if autocast else runner.model.dtype
    classes = case.subject.classes + [str(k) for k in range(len(case.subject.classes), findings.classes)]
    described = {
        "shape": tuple(samples.x.shape[1:]),
        "data_hash": digest(samples.x, samples.y),
        "classes": classes,
    }
    ties, tie_notes = attacked_ties(runner.model, findings, runner.journal.worst, samples.y)
    record = AuditRecord(
        samples=len(samples.y),
        threat=ThreatRecord.model_validate({"norm": last.threat.norm, "eps": last.threat.eps}),
        randomized=findings.randomized,
        trusted=not any(check.in_doubt for check in checks),
        clean=wilson(runner.clean.correct),
        **{key: getattr(curve[-1], key) for key in ("robust", "literature", "attacks", "protocols")},
        checks=checks,
        ties=ties,
        per_class=_per_class(samples.y, runner.clean.correct, campaigns[-1].correct),
        curve=curve,
        unbounded=last.unbounded,
        subject=case.subject.model_copy(update=described),
        spiking_layers=findings.layers,
        gradient=str(last.routes[0]) if plan.level and findings.layers.swapped else None,
        notes=list(
            dict.fromkeys(
                [
                    *case.notes,
                    *adapter.notes,
                    *findings.notes,
                    *tie_notes,
                    *(note for ended in campaigns for note in ended.campaign.notes),
                    *_oddities(last.threat),
                ]
            )
        ),
        level=plan.level,
        seed=plan.options.seed,
        version=version("spikeproof"),
        kernel=adapter.kernel(),
        device=str(adapter.device),
        precision=str(precision).removeprefix("torch."),
        ranks=ranks(),
        sample_ids=samples.index.tolist(),
    )
    worst = runner.journal.worst
    prediction = runner.score(worst, last.threat).prediction
    arrays = (worst, samples.y, samples.index, samples.x, prediction, runner.clean.prediction)
    return record, Adversarial(*(tensor.numpy() for tensor in arrays))


def _per_class(y: Tensor, clean: Tensor, robust: Tensor) -> list[ClassAccuracy]:
    members = {label: y == label for label in y.unique().tolist()}
    return [
        ClassAccuracy(
            label=label, samples=int(rows.sum()), clean=mean(clean[rows]), robust=mean(robust[rows])
        )
        for label, rows in members.items()
    ]


def _curve(campaigns: list[Ended], findings: Findings, draws: int) -> list[CurvePoint]:
    points, lowest, final = [], None, campaigns[-1].correct
    for campaign, course, correct in campaigns:
        if findings.randomized:
            # Inputs for a smaller ε are allowed here too, so they stand in if they happened to score lower.
            correct = lowest = correct if lowest is None else min(correct, lowest, key=mean)
        else:
            # A sample has fallen only if its saved input also fools the model in the final scoring.
            correct = correct.maximum(final)
        literature = _literature(campaign)
        protocols = randomized.summarize(correct, draws, course.protocols, course.ladder) if draws else None
        point = {"literature": literature, "attacks": campaign.records, "protocols": protocols}
        points.append(
            CurvePoint.model_validate({"eps": campaign.threat.eps, "robust": wilson(correct), **point})
        )
    return points


def _literature(campaign: Campaign) -> dict[str, float]:
    """A named fgsm or pgd7 counts if it ran as the papers run it."""

    def as_published(record: AttackRecord) -> bool:
        plain = record.name in LITERATURE and not (record.gradient or campaign.findings.randomized)
        return plain or record.role == "literature"

    return {r.name: r.accuracy for r in campaign.records if r.accuracy is not None and as_published(r)}


def _merged_checks(campaigns: list[Ended]) -> list[Check]:
    """The checks at the largest ε, except where one left doubt at a smaller ε."""
    checks = {check.name: check for check in campaigns[-1].course.checks}
    for campaign, course, _ in campaigns[:-1]:
        for check in course.checks:
            if check.in_doubt and not checks[check.name].in_doubt:
                detail = f"At ε = {campaign.threat.eps:.4g}: {check.detail}"
                checks[check.name] = check.model_copy(update={"detail": detail})
    return list(checks.values())


def _oddities(threat: Threat) -> Iterator[str]:
    """Signs that the user may have audited something else than they meant to."""
    if threat == Threat("linf", 1.0):
        yield "ε = 1 allows any image at all. For one grey level, give 1/255."
    if threat.norm == "l2" and 0 < threat.eps <= DEFAULT_EPS:
        yield f"ε = {threat.eps:.3g} is very small for L2, where 0.5 is usual on CIFAR-10. Set it with --eps."
