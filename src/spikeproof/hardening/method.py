"""How a network is hardened: through the bounds where they cover it, and otherwise adversarially."""

from typing import Any, NamedTuple

from spikeproof.adapters.driving import BATCH, Driven
from spikeproof.attacks.route import read_route
from spikeproof.attacks.threat import Threat
from spikeproof.data.sampling import spread
from spikeproof.errors import InputError
from spikeproof.graph import NotUnderstood
from spikeproof.hardening.bounds import bounded_graph
from spikeproof.records.audit import AuditRecord
from spikeproof.records.hardening import Method
from spikeproof.records.settings import merged
from spikeproof.runs.recipe import defense_list

SHARED: dict[str, Any] = {
    "optimizer": "adamw",
    "weight_decay": 0.0,
    "schedule": "linear",
    "warmup": 0.02,
    "loss": "mean",
    "validation": 0.05,
    "gtc_batches": 0,
}
BOUNDS: dict[str, Any] = {
    "learning_rate": 0.02,
    "ibp": {
        "relative_eps": 1.2,
        "warmup": 0.5,
        "rates": 0.9,
        "sharpen": 64,
        "rescale": True,
        "leniency": 0.5,
        "central": 0.2,
        "l1": 3e-5,
        "proportional": True,
    },
}
# An audit breaks far more than the attack in training does, by steering which neurons fire. A wider budget and sparse
# weights close most of that gap.
ADVERSARIAL: dict[str, Any] = {
    "learning_rate": 0.02,
    "at": {"steps": 1, "warmup": 0.2, "relative_eps": 1.5, "l1": 1e-4, "proportional": True},
}
SETTINGS = {"bounds": BOUNDS, "adversarial": ADVERSARIAL, "named": {"learning_rate": 0.002}}
# By default a run shows the network about this many samples, within these numbers of epochs.
SAMPLES_SHOWN = {"bounds": 600_000, "adversarial": 120_000, "named": 120_000}
FEWEST_EPOCHS, MOST_EPOCHS = 5, 100
# A small set, as most of recordings are, would get too few steps from large batches.
FEWEST_BATCHES, SMALLEST_BATCH, LARGEST_BATCH = 32, 32, 128
LARGEST_LOGIT = 8.0


class Choice(NamedTuple):
    method: Method
    defense: list[Any]
    reason: str
    settings: dict[str, Any]  # Recipe keys.

    def after(self, audit: AuditRecord) -> "Choice":
        """Adversarial training takes the spike gradient that this audit of the model found best."""
        if self.method != "adversarial" or not audit.gradient:
            return self
        route = read_route(audit.gradient)
        best = {
            "surrogate": route.spike_gradient and str(route.spike_gradient),
            "detach_reset": route.detach_reset,
        }
        reason = f"{self.reason} The attack takes the first audit's best spike gradient: {audit.gradient}."
        return self._replace(reason=reason.strip(), settings=merged(self.settings, {"at": best}))


def choose(driven: Driven, threat: Threat, named: Any) -> Choice:
    """`named` holds the user's own choice of defenses, if they made one."""
    if named is not None:
        defense, reason = defense_list(named), ""
        if "ibp" in defense and (obstacle := _without_bounds(driven, threat)):
            raise InputError(f"This model has no bounds to train through. {obstacle} Leave --defense out.")
    elif obstacle := _without_bounds(driven, threat):
        defense, reason = ["at"], f"There are no bounds for it. {obstacle}"
    else:
        defense, reason = ["ibp"], ""
    method: Method = "bounds" if "ibp" in defense else "adversarial" if "at" in defense else "named"
    size = len(driven.dataset.train or driven.dataset.test)
    epochs = min(max(round(SAMPLES_SHOWN[method] / size), FEWEST_EPOCHS), MOST_EPOCHS)
    fitted = {
        "epochs": epochs,
        "batch_size": min(max(size // FEWEST_BATCHES, SMALLEST_BATCH), LARGEST_BATCH),
        "augment.flip": driven.dataset.may_be_mirrored,
        "logit_scale": _logit_scale(driven),
    }
    return Choice(method, defense, reason, merged(SHARED, SETTINGS[method], fitted))


def _logit_scale(driven: Driven) -> float | None:
    """Counts of spikes, rates and probabilities have a ceiling, below which a cross-entropy could never get small."""
    split = driven.dataset.train or driven.dataset.test
    with driven.prepared():
        outputs = driven.adapter.logits(split.take(spread(len(split), BATCH)).to(driven.adapter.device))
    highest = float(outputs.max())
    is_capped = highest <= 1 + 1e-5 or 4 * len(outputs.unique()) <= outputs.numel()
    return (
        float(f"{LARGEST_LOGIT / highest:.2g}") if is_capped and outputs.min() >= 0 and highest > 0 else None
    )


def _without_bounds(driven: Driven, threat: Threat) -> str | None:
    try:
        bounded_graph(driven, threat)
    except NotUnderstood as reason:
        return str(reason)
    return None
