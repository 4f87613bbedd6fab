"""Turning what the cascade found at each ε into the audit's record."""

from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spikeproof.attacks.route import Method, Route
from spikeproof.attacks.threat import DEFAULT_EPS, NORMS, Threat
from spikeproof.auditing.cascade import certificates
from spikeproof.auditing.cascade.state import Cascade, CountedAttack
from spikeproof.auditing.running.runner import Runner
from spikeproof.auditing.running.scoring import mean, resubmissions, with_interval
from spikeproof.auditing.schedule import LITERATURE
from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.preflight import Findings, attacked_ties
from spikeproof.hashing import digest
from spikeproof.nn.faster import coarse_type, products_name
from spikeproof.ranks import from_every_rank, ranks
from spikeproof.records.audit import (
    Adversarial,
    AttackRecord,
    AuditRecord,
    Check,
    ClassAccuracy,
    CurvePoint,
    Protocols,
    ThreatRecord,
    UnboundedRecord,
)

TIME_LIMIT = "time-limit"
_INSIDE = {False: "", True: ", at the encoder's spikes"}


class Ending(NamedTuple):
    """How the samples stood after the cascade at one ε. Only the largest ε is sure to have predictions."""

    cascade: Cascade
    correct: Tensor
    prediction: Tensor = torch.zeros(0)

    @property
    def proved(self) -> Tensor | None:
        """Scoring may round otherwise than the listing did, in its other batches, and then has the last word."""
        return None if self.cascade.proved is None else self.cascade.proved & (self.correct == 1)


def conclude(
    case: Case, runner: Runner, findings: Findings, endings: list[Ending]
) -> tuple[AuditRecord, Adversarial]:
    samples, plan, adapter, clean = case.samples, case.plan, case.adapter, runner.worst.clean
    last, correct, prediction = endings[-1]
    checks = findings.checks + _merged_checks([ending.cascade for ending in endings])
    # A certificate that is void at one ε is void at all.
    void = any(check.name == certificates.CHECK and not check.passed for check in checks)
    proved = [None if void else ending.proved for ending in endings]
    curve, complete = (
        _curve(endings, proved, runner.worker.draws.scoring),
        TIME_LIMIT not in [c.name for c in checks],
    )
    ties, tie_notes = attacked_ties(runner.worker.model, findings, runner.worst.inputs.x, samples.y)
    notes = [*case.notes, *chain(*from_every_rank(adapter.notes)), *findings.notes, *tie_notes]
    notes += [note for ending in endings for note in ending.cascade.notes]
    if last.listed is not None and not void:
        notes = [note.replace(certificates.NONE, "No certificate from bounds.") for note in notes]
    if not complete and proved[-1] is None and not any(note.startswith(certificates.NONE) for note in notes):
        notes.append(f"{certificates.NONE} The time ran out before the proof.")
    autocast = torch.is_autocast_enabled(adapter.device.type)
    precision = torch.get_autocast_dtype(adapter.device.type) if autocast else runner.worker.model.dtype
    products = products_name(adapter.device)
    coarse = plan.level and precision == torch.float32 and products != "none"
    classes = case.subject.classes + [str(k) for k in range(len(case.subject.classes), findings.classes)]
    described = {
        "shape": tuple(samples.x.shape[1:]),
        "data_hash": digest(samples.x, samples.y),
        "classes": classes,
    }
    # Trying every input certifies a sample, but does not bound its work.
    unbounded_work = last.listed is not None and bool(last.listed.any())
    record = AuditRecord(
        samples=len(samples.y),
        threat=ThreatRecord.model_validate(
            {
                "norm": last.threat.norm,
                "eps": last.threat.eps,
                "channel_eps": last.threat.channel_eps,
                "asynchronous": adapter.reorders,
            }
        ),
        randomized=findings.randomized,
        trusted=not any(check.in_doubt for check in checks),
        clean=with_interval(clean.correct),
        **{
            key: getattr(curve[-1], key)
            for key in ("robust", "certified", "literature", "attacks", "protocols")
        },
        activity=None if proved[-1] is None or unbounded_work else last.activity,
        checks=checks,
        complete=complete,
        ties=ties,
        per_class=_per_class(samples.y, clean.correct, correct, proved[-1]),
        curve=curve,
        unbounded=[_unbounded(entry, last) for entry in last.entries if not entry.spec.attack.bounded],
        subject=case.subject.model_copy(update=described),
        spiking_layers=findings.layers,
        gradient=str(last.routes[0]) if plan.level and findings.layers.swapped else None,
        notes=list(dict.fromkeys([*notes, *_oddities(last.threat)])),
        level=plan.level,
        seed=plan.options.seed,
        version=version("spikeproof"),
        kernel=adapter.kernel(),
        device=str(adapter.device),
        precision=str(precision).removeprefix("torch."),
        gradient_precision=str(coarse_type(adapter.device) if coarse else precision).removeprefix("torch."),
        products=products,
        batch_size=findings.batch_size,
        ranks=ranks(),
        sample_ids=samples.places.tolist(),
        **_per_sample(clean.correct, endings, findings.randomized),
    )
    x, x_clean = (case.spec.as_taken(each).contiguous() for each in (runner.worst.inputs.x, samples.x))
    arrays = (x, samples.y, samples.places, x_clean, prediction, clean.prediction)
    certified = torch.zeros(len(samples.y), dtype=torch.bool) if proved[-1] is None else proved[-1]
    return record, Adversarial(*(tensor.numpy() for tensor in (*arrays, certified)))


def _per_sample(clean: Tensor, endings: list[Ending], randomized: bool) -> dict[str, Any]:
    """A randomized model's sample is broken once it is right on no more than half of the draws."""
    final = endings[-1].correct
    standing = [(0.0, clean)] + [
        (ending.cascade.threat.eps, ending.correct if randomized else ending.correct.maximum(final))
        for ending in endings
    ]
    smallest = torch.full((len(clean),), torch.inf, dtype=torch.float64)
    for eps, correct in reversed(standing):
        smallest[correct <= 0.5] = eps
    *breaking, median = (e if e < torch.inf else None for e in [*smallest.tolist(), float(smallest.median())])
    # As in `_curve`, a randomized model's figure is the lowest at any ε.
    scored = min((ending.correct for ending in reversed(endings)), key=mean) if randomized else final
    return {"correct": scored.tolist(), "breaking_eps": breaking, "median_breaking_eps": median}


def _per_class(y: Tensor, clean: Tensor, robust: Tensor, certified: Tensor | None) -> list[ClassAccuracy]:
    members = {label: y == label for label in y.unique().tolist()}
    return [
        ClassAccuracy(
            label=label,
            samples=int(rows.sum()),
            clean=mean(clean[rows]),
            robust=mean(robust[rows]),
            certified=None if certified is None else mean(certified[rows]),
        )
        for label, rows in members.items()
    ]


def _curve(endings: list[Ending], proved: list[Tensor | None], draws: int) -> list[CurvePoint]:
    """`draws` are those that scored each input, and 0 for a model without randomness."""
    points, lowest, final = [], None, endings[-1].correct
    for (cascade, correct, _), certified in zip(endings, proved, strict=True):
        protocols = None
        if draws:
            # Inputs for a smaller ε are allowed here too, so they stand in if they happened to score lower.
            correct = lowest = correct if lowest is None else min(correct, lowest, key=mean)
            left = resubmissions(correct, draws)
            protocols = Protocols(
                **cascade.protocols,
                averaged=with_interval(correct),
                resubmissions=left,
                draws=cascade.ladder,
                scoring_draws=draws,
            )
        else:
            # A sample has fallen only if its saved input also fools the model in the final scoring.
            correct = correct.maximum(final)
        attacks = [
            AttackRecord(**_line(entry, cascade)) for entry in cascade.entries if entry.spec.attack.bounded
        ]
        literature = _literature(attacks, bool(draws))
        points.append(
            CurvePoint(
                eps=cascade.threat.eps,
                robust=with_interval(correct),
                certified=None if certified is None else with_interval(certified),
                literature=literature,
                attacks=attacks,
                protocols=protocols,
            )
        )
    return points


def _line(entry: CountedAttack, cascade: Cascade) -> dict[str, Any]:
    spec, outcome, role, broken, plain = entry
    whole = plain and len(outcome.rows) == len(cascade.worst.everyone)
    swaps = cascade.findings.layers.swapped or spec.source or spec.route.gradient is Method.ESTIMATE
    route = spec.route if swaps else spec.route._replace(gradient=None)
    return {
        "name": spec.label,
        "attacked": len(outcome.rows),
        "broken": int(broken.sum()),
        "added": int((broken & (outcome.before > 0.5)).sum()) if spec.attack.bounded else 0,
        "forward": round(float(outcome.forward.sum())),
        "backward": round(float(outcome.backward.sum())),
        "seconds": round(float(outcome.seconds.sum()), 4),
        "accuracy": mean(cascade.alone(outcome, spec.protocol == "known")) if whole else None,
        "role": role,
        "gradient": None if route == Route() or spec.attack.queries else str(route) + _INSIDE[spec.recodes],
        "rejected": int(outcome.rejected.sum()),
    }


def _unbounded(entry: CountedAttack, cascade: Cascade) -> UnboundedRecord:
    norms = NORMS if entry.broken.any() else ()
    sizes = {f"median_{norm}": float(getattr(entry.outcome, norm)[entry.broken].median()) for norm in norms}
    return UnboundedRecord.model_validate(_line(entry, cascade) | sizes)


def _literature(attacks: list[AttackRecord], randomized: bool) -> dict[str, float]:
    """A named fgsm or pgd7 counts if it ran as the papers run it."""

    def as_published(attack: AttackRecord) -> bool:
        return attack.role == "literature" or (
            attack.name in LITERATURE and not (attack.gradient or randomized)
        )

    return {a.name: a.accuracy for a in attacks if a.accuracy is not None and as_published(a)}


def _merged_checks(cascades: list[Cascade]) -> list[Check]:
    """The checks at the largest ε, except where one left doubt at a smaller ε."""
    checks = {check.name: check for check in cascades[-1].checks}
    for cascade in cascades[:-1]:
        for check in cascade.checks:
            if check.in_doubt and not (check.name in checks and checks[check.name].in_doubt):
                detail = f"At ε = {cascade.threat.eps:.4g}: {check.detail}"
                checks[check.name] = check.model_copy(update={"detail": detail})
    return list(checks.values())


def _oddities(threat: Threat) -> Iterator[str]:
    """Signs that the user may have audited something else than they meant to."""
    if threat == Threat("linf", 1.0):
        yield "ε = 1 allows any image at all. For one grey level, give 1/255."
    if threat.norm == "l2" and 0 < threat.eps <= DEFAULT_EPS:
        yield f"ε = {threat.eps:.3g} is very small for L2, where 0.5 is usual on CIFAR-10. Set it with --eps."
