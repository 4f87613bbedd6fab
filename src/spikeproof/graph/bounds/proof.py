"""Certifying samples: `prove`, which the audit and `spikeproof.certify` share."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from spikeproof.attacks.threat import Threat
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.bounds.arithmetic import Arithmetic, arithmetic_of
from spikeproof.graph.bounds.inputs import allowed_inputs, require_bounded
from spikeproof.graph.bounds.margins import bound_margins
from spikeproof.nn.modes import evaluating

# A batch's largest tensor has about this many entries.
BATCH_ENTRIES = 1 << 21
PROBED_SAMPLES = 4
# No sample is certified by bounds wider than its logits lie apart. This much wider on every probed sample,
# and the others are not tried.
HOPELESS = 1.5


@dataclass(frozen=True)
class Proof:
    """A bool per sample, or else the reason why nothing was proved."""

    certified: Tensor | None
    reason: str | None = None


def prove(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, *, give_up: bool = False) -> Proof:
    """Certify each sample against every input that `threat.contains`.

    With `give_up`, a few samples are tried first, and hopeless bounds end the work there.
    """
    try:
        with torch.inference_mode(False), torch.no_grad(), evaluating(model):
            prover = _Prover.of(model, x, y, threat)
            if give_up:
                probed = torch.linspace(0, len(x) - 1, min(len(x), PROBED_SAMPLES)).long()
                prover.require_hope(x[probed], y[probed])
            batches = zip(x.split(prover.batch_size), y.split(prover.batch_size), strict=True)
            return Proof(torch.cat([prover.certify(*batch) for batch in batches]))
    except NotUnderstood as reason:
        return Proof(None, str(reason))


@dataclass(frozen=True)
class _Prover:
    model: nn.Module
    graph: Graph  # in float64
    threat: Threat
    arithmetic: Arithmetic
    like: Tensor  # has the model's type and device

    @staticmethod
    def of(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> "_Prover":
        require_bounded(threat)
        if threat.norm == "shift" and (x.ndim < 3 or not torch.equal(x, x.round().abs())):
            raise NotUnderstood("Under shift the inputs must be whole counts of events, [N, T, ...].")
        floats = (t for t in model.parameters() if t.is_floating_point())
        like = next(floats, x if x.is_floating_point() else x[:1].float())
        if like.dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled(like.device.type):
            raise NotUnderstood(
                "The model runs in reduced precision, and a certificate covers float32 and float64."
            )
        graph = walk(model, x[:3].to(like), frames=True if threat.norm == "shift" else None)
        if not 0 <= y.min() <= y.max() < (classes := graph.nodes[-1].shape[0]):
            raise NotUnderstood(
                f"The labels run from {y.min()} to {y.max()}, and the model has {classes} classes."
            )
        if classes < 2:
            raise NotUnderstood("The model gives one logit, and a proof compares one logit for each class.")
        return _Prover(model, graph.map(Tensor.double), threat, arithmetic_of(graph, like), like)

    @property
    def batch_size(self) -> int:
        sizes = [node.steps * math.prod(node.shape) for node in self.graph.nodes]
        weighted = [node for node in self.graph.nodes if isinstance(node.layer, layers.Conv | layers.Linear)]
        # The head's differences, and under l0 the first layer's gains, have an entry for each weight in use.
        for node in weighted[-1:] + weighted[: self.threat.norm == "l0"]:
            sizes.append(math.prod(node.shape) * node.layer.settings()["weight"][0].numel())
        return max(1, BATCH_ENTRIES // max(sizes))

    def certify(self, x: Tensor, y: Tensor) -> Tensor:
        lowest, _ = self._margins(x, y)
        return ((lowest > 0).sum(1) == lowest.shape[1] - 1).cpu()

    def require_hope(self, x: Tensor, y: Tensor) -> None:
        lowest, clean = self._margins(x, y)
        widths = (clean - lowest).amax(1) / (clean.amax(1) - clean.amin(1))
        if not (widths < HOPELESS).any():
            raise NotUnderstood(
                f"On {len(x)} samples the bounds were over {HOPELESS:g} times as wide as the logits lie apart, so "
                "no more were tried. Bounds are tight on networks that were trained with the defense ibp."
            )

    def _margins(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The bounds on the margins, and the margins that the model itself gives the clean inputs."""
        x, y = x.to(self.like), y.to(self.like.device)
        # An attack's input may overshoot ε by its own rounding, and is then compared in float32.
        slack = 1.01 * self.threat.slack(x.double())
        inputs = allowed_inputs(self.graph, x.double(), self._stored_threat(), slack)
        lowest = bound_margins(self.graph, inputs, y, self.arithmetic).lowest
        logits = self.model(x.clone()).double()
        clean = logits.gather(1, y[:, None]) - logits
        if (clean < lowest - 1e-9 * lowest.abs()).any():
            raise NotUnderstood(
                "The model's own logits lie outside their bounds, so the bounds do not describe it."
            )
        return lowest, clean

    def _stored_threat(self) -> Threat:
        """The threat, with a range that also holds its own ends as the model's type rounds them."""
        threat, channels = self.threat, self.threat.channels

        def hull(low: float, high: float) -> tuple[float, float]:
            stored = torch.tensor([low, high], dtype=self.like.dtype).tolist()
            return min(low, stored[0]), max(high, stored[1])

        if channels and channels.ranges:
            channels = replace(channels, ranges=tuple(hull(*ends) for ends in channels.ranges))
        low, high = hull(threat.low, threat.high)
        eps = threat.eps if threat.norm == "linf" else math.floor(threat.eps)
        return replace(threat, eps=eps, low=low, high=high, channels=channels)
