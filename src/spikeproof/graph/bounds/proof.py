"""Certifying samples: `prove`, which the audit and `spikeproof.certify` share."""

import math
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor, nn

from spikeproof.attacks.threat import COUNTED, Threat
from spikeproof.graph import Graph, NotUnderstood, layers, walk
from spikeproof.graph.bounds.activity import Activity, Tally
from spikeproof.graph.bounds.arithmetic import Arithmetic, arithmetic_of
from spikeproof.graph.bounds.checking import points_around, require_same_function
from spikeproof.graph.bounds.inputs import (
    allowed_inputs,
    are_counts,
    require_bounded,
    require_counts,
    require_labels,
)
from spikeproof.graph.bounds.margins import bound_margins
from spikeproof.nn.modes import evaluating
from spikeproof.records.audit import ActivityRecord

# A batch's largest tensor has about this many entries.
BATCH_ENTRIES = 1 << 21
PROBED_SAMPLES = 4
# No sample is certified by bounds wider than its logits lie apart. This much wider on every probed sample,
# and the others are not tried.
HOPELESS = 1.5


@dataclass(frozen=True)
class Proof:
    """A bool per sample, or else the reason why nothing was proved. A `note` says what it leaves uncovered."""

    certified: Tensor | None
    reason: str | None = None
    note: str | None = None
    activity: ActivityRecord | None = None  # of a network that spikes

    def joined(self, other: "Proof") -> "Proof":
        """With a proof for other samples of the same set, under the same threat."""
        if self.certified is None or other.certified is None:
            return self if self.certified is None else other
        records = [dict(proof.activity) for proof in (self, other) if proof.activity]
        most = {key: max(record[key] for record in records) for key in ActivityRecord.model_fields if records}
        return replace(
            self,
            certified=self.certified | other.certified,
            activity=ActivityRecord(**most) if most else None,
        )


def prove(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, *, give_up: bool = False) -> Proof:
    """Certify each sample against every input that `threat.contains`. The bounds are computed on the CPU.

    With `give_up`, a few samples are tried first, and hopeless bounds end the work there.
    """
    try:
        with torch.inference_mode(False), torch.no_grad(), evaluating(model):
            prover = _Prover.of(model, x, y, threat)
            x, y = x.cpu().to(prover.like.dtype), y.cpu()
            if give_up:
                probed = torch.linspace(0, len(x) - 1, min(len(x), PROBED_SAMPLES)).long()
                prover.require_hope(x[probed], y[probed])
            batches = zip(x.split(prover.batch_size), y.split(prover.batch_size), strict=True)
            parts = [prover.certify(*batch) for batch in batches]
            certified, *activity = map(torch.cat, zip(*parts, strict=True))
            if certified.any():
                most = 8 * prover.batch_size
                require_same_function(
                    prover.logits, prover.graph, x[certified], threat, prover.arithmetic, most
                )
            spiking = any(isinstance(node.layer, layers.Fire) for node in prover.graph.nodes)
            most_work = Activity(*activity).most_of(certified) if spiking else None
            return Proof(certified, note=prover.note, activity=most_work)
    except NotUnderstood as reason:
        return Proof(None, str(reason))


@dataclass(frozen=True)
class _Prover:
    model: nn.Module
    graph: Graph  # in float64, on the CPU
    threat: Threat
    arithmetic: Arithmetic
    note: str | None
    like: Tensor  # has the model's type and device
    events: bool  # whether the input counts as spikes

    @staticmethod
    def of(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> "_Prover":
        require_bounded(threat)
        if threat.norm == "shift":
            require_counts(x)
        tensors = [*chain(model.parameters(), model.buffers()), x, torch.zeros(0)]
        dtype = next(tensor.dtype for tensor in tensors if tensor.is_floating_point())
        like = torch.zeros(0, dtype=dtype, device=tensors[0].device)
        if like.dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled(like.device.type):
            raise NotUnderstood(
                "The model runs in reduced precision, and a certificate covers float32 and float64."
            )
        graph = walk(model, x[:3].to(like), frames=True if threat.norm == "shift" else None)
        require_labels(y, classes := graph.nodes[-1].shape[0])
        if classes < 2:
            raise NotUnderstood("The model gives one logit, and a proof compares one logit for each class.")
        wide = graph.map(lambda tensor: tensor.cpu(), every=True).map(Tensor.double)
        events = threat.norm in COUNTED or (graph.nodes[0].steps > 1 and are_counts(x))
        return _Prover(model, wide, threat, *arithmetic_of(graph, like), like, events)

    def logits(self, x: Tensor) -> Tensor:
        """The untouched model's."""
        with torch.backends.nnpack.flags(enabled=False):
            return self.model(x.to(self.like, copy=True)).cpu()

    @property
    def batch_size(self) -> int:
        sizes = [node.steps * math.prod(node.shape) for node in self.graph.nodes]
        weighted = [node for node in self.graph.nodes if isinstance(node.layer, layers.Conv | layers.Linear)]
        # The head's differences, and under l0 the first layer's gains, have an entry for each weight in use.
        for node in weighted[-1:] + weighted[: self.threat.norm == "l0"]:
            sizes.append(math.prod(node.shape) * node.layer.settings()["weight"][0].numel())
        return max(1, BATCH_ENTRIES // max(sizes))

    def certify(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """Whether each sample is certified, and then its `Activity`."""
        tally = Tally(self.graph, len(x), self.events)
        lowest, _ = self._margins(x, y, tally)
        certified = (lowest > 0).sum(1) == lowest.shape[1] - 1
        if certified.any():
            self._margins_at(points_around(x[certified], self.threat), y[certified], lowest[certified])
        return certified, *tally.activity

    def require_hope(self, x: Tensor, y: Tensor) -> None:
        lowest, clean = self._margins(x, y)
        widths = (clean - lowest).amax(1) / (clean.amax(1) - clean.amin(1))
        if not (widths < HOPELESS).any():
            raise NotUnderstood(
                f"On {len(x)} samples the bounds were over {HOPELESS:g} times as wide as the logits lie apart, so "
                "no more were tried. Bounds are tight on networks that were trained with the defense ibp."
            )

    def _margins(self, x: Tensor, y: Tensor, tally: Tally | None = None) -> tuple[Tensor, Tensor]:
        """The bounds on the margins, and the margins that the model itself gives the clean inputs."""
        # An attack's input may overshoot ε by its own rounding, and is then compared in float32.
        slack = 1.01 * self.threat.slack(x.double())
        inputs = allowed_inputs(self.graph, x.double(), self._stored_threat(), slack)
        lowest = bound_margins(self.graph, inputs, y, self.arithmetic, tally).lowest
        return lowest, self._margins_at(x, y, lowest)

    def _margins_at(self, x: Tensor, y: Tensor, lowest: Tensor) -> Tensor:
        """The model's own margins at allowed inputs, which must respect their bounds."""
        logits = self.logits(x).double()
        if isinstance(last := self.graph.nodes[-1].layer, layers.Softmax) and not last.log:
            # Probabilities underflow, so only their order is compared.
            logits, lowest = logits.clamp(min=1e-30).log(), torch.where(lowest > 0, 0.0, -math.inf)
        margins = logits.gather(1, y[:, None]) - logits
        # A device without float64 hands an integer network's logits back in float32.
        room = (1e-9 if self.like.is_cpu else 1e-6) * logits.abs().amax(1, keepdim=True)
        if (margins < lowest - room).any():
            raise NotUnderstood(
                "The proof is void: the model's own logits lie outside their bounds, so the bounds do not describe it."
            )
        return margins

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
