"""Plans that do not fit the model, refused before the first attack."""

from collections.abc import Mapping

from spikeproof.auditing.setup.case import Case
from spikeproof.auditing.setup.preflight import Findings
from spikeproof.errors import InputError

MISSING_SOURCE = {
    "source": "needs a model to transfer from. Give its run folder with --source.",
    "twin": "needs the model's ReLU twin, which only spikeproof's spiking models have. Use --source instead.",
}


def refuse_misfits(case: Case, findings: Findings, sources: Mapping[str, Findings]) -> None:
    if "source" in sources and sources["source"].classes != findings.classes:
        raise InputError(
            f"The source model has {sources['source'].classes} classes and the audited one {findings.classes}. "
            "Give a source that was trained on the same classes."
        )
    for spec in case.plan.named:
        if spec.source and spec.source not in sources:
            raise InputError(f"The attack {spec.label} {MISSING_SOURCE[spec.source]}")
        found = sources[spec.source] if spec.source else findings
        attacked = {None: case.adapter, "source": case.source}.get(spec.source)
        if attacked and (refusal := attacked.refusal_of(spec.route.spike_gradient)):
            raise InputError(f"The attack {spec.label} cannot run. {refusal}")
        if spec.held and not found.holdable:
            raise InputError(
                f"The attack {spec.label} must hold one draw, but seeding does not fix this model's noise. "
                "Draw from PyTorch's global generator, or use protocol=fresh."
            )
