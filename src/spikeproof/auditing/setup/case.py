"""A model, its samples and a threat, checked and ready to audit."""

from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.chip import on_chip
from spikeproof.adapters.driving import require_time_axis
from spikeproof.attacks.catalog import Attack
from spikeproof.attacks.route import read_gradient
from spikeproof.attacks.spec import AttackSpec, parse_attack, split_attacks
from spikeproof.attacks.threat import COUNTED, THREATS, Threat, threats_for
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.setup.options import AuditOptions
from spikeproof.auditing.setup.samples import Samples, choose_samples, described
from spikeproof.data.dataset import Dataset
from spikeproof.errors import InputError, look_up
from spikeproof.hashing import code_hash, digest, model_hash, printed_hash
from spikeproof.records.audit import Subject
from spikeproof.records.input import InputSpec

# Stored audits are recognized by a hash of these, so they stay as they are whatever else changes.
_FINGERPRINT_VERSION = "0.1.0"
_FINGERPRINT_OPTIONS = {"norm", "gradient", "seed", "batch_size", "draws"}
_StoredThreat = namedtuple("Threat", "norm eps low high")  # type: ignore[name-match]


@dataclass(frozen=True)
class Plan:
    """What will run. Everything in it has been checked before the first attack."""

    options: AuditOptions
    threats: list[Threat]
    level: str | None
    named: list[AttackSpec]


@dataclass(frozen=True)
class Case:
    adapter: Adapter
    samples: Samples
    plan: Plan
    subject: Subject
    spec: InputSpec
    source: Adapter | None = None
    notes: Sequence[str] = ()
    run: Path | None = None
    leak: str | None = None  # A reason to think that the model was trained on the samples.

    def fingerprint(self, stored_hash: str | None = None) -> str:
        """Equal for two audits of the same weights and samples with the same options.

        It cannot see all the code that a model runs, which is why a stored audit's logits are also compared.
        `stored_hash` is what an earlier release knew the model by.
        """
        plan = self.plan
        models = [stored_hash or model_hash(self.adapter.model)]
        if self.source:
            models.append((printed_hash if stored_hash else model_hash)(self.source.model))
        supplied = [spec.proposals for spec in plan.named if spec.proposals is not None]
        code = [code_hash(spec.name) for spec in plan.named]
        chosen = (
            [_StoredThreat(threat.norm, threat.eps, threat.low, threat.high) for threat in plan.threats],
            plan.level,
            [spec.label for spec in plan.named],
            plan.options.model_dump(include=_FINGERPRINT_OPTIONS),
            self.subject.settings,
        )
        if self.spec.taken != self.spec.axes:
            code.append(self.spec.taken)
        code += [repr(threat.channels) for threat in plan.threats if threat.channels]
        return digest(_FINGERPRINT_VERSION, models, code, chosen, *self.samples, *supplied)

    def fingerprints(self) -> list[str]:
        """Those that a stored audit of these very weights may have, with today's first."""
        return [self.fingerprint(), self.fingerprint(printed_hash(self.adapter.model))]


def build_case(
    adapter: Adapter,
    dataset: Dataset,
    options: AuditOptions,
    subject: Subject,
    *,
    eps: Any,
    source: Adapter | None,
    supplied: tuple[Tensor, Tensor | None] | None,
    notes: Sequence[str] = (),
    run: Path | None = None,
) -> Case:
    """Choose the samples and plan the attacks. `supplied` holds a user's own inputs, and their places."""
    spec, samples = dataset.spec, choose_samples(dataset, options.samples, options.seed, options.batch_size)
    plan = make_plan(options, 0 if eps is None and options.asynchronous else eps, samples.x, spec)
    if options.norm == "shift":
        require_time_axis(adapter, dataset, options.batch_size)
    if supplied is not None:
        total = len(dataset.test if dataset.left_out is None else dataset.left_out)
        plan = _with_supplied(plan, samples, *supplied, total)
    subject = described(subject, adapter, dataset)
    if options.asynchronous:
        adapter = on_chip(adapter, samples.x, plan.threats[0], options.batch_size, len(dataset.classes))
        subject = subject.model_copy(update={"bits": 8})
    return Case(adapter, samples, plan, subject, spec, source, (*notes, *dataset.notes), run, dataset.leak)


def make_plan(options: AuditOptions, eps: Any, x: Tensor, spec: InputSpec) -> Plan:
    norm = options.norm
    if norm in COUNTED and eps is not None and not torch.equal(x, x.round()):
        raise InputError(f"{norm} changes events, but these inputs are not whole counts. Use linf or l2.")
    threats = threats_for(spec, norm, eps)
    read_gradient(options.gradient)
    named = [parse_attack(text, norm, options.gradient) for text in split_attacks(options.attacks)]
    if options.gradient and not named:
        raise InputError("--gradient is for the attacks named by --attacks. A level finds its own gradient.")
    level = options.level or (None if named else "standard")
    look_up("level", level or "standard", LEVELS)
    return Plan(options, threats, level, named)


def _with_supplied(plan: Plan, samples: Samples, x_adv: Tensor, index: Tensor | None, total: int) -> Plan:
    """Add a user's adversarial inputs. `index` gives their places among the `total` test samples."""
    if index is None and len(x_adv) in (total, len(samples.x)):
        index = torch.arange(total) if len(x_adv) == total else samples.places
    if index is None or len(index) != len(x_adv) or index.max() >= total:
        raise InputError(
            f"There are {len(x_adv)} adversarial inputs for {total} test samples. Give one for each, or an "
            f"array `index` with each one's place in the test set, from 0 to {total - 1}."
        )
    place = torch.full((total,), -1).index_copy(0, index, torch.arange(len(index)))[samples.places]
    if (place < 0).all():
        raise InputError(
            "No adversarial input belongs to an audited sample. Raise --samples to take them in."
        )
    proposals = samples.x.clone()
    proposals[place >= 0] = x_adv[place[place >= 0]]
    spec = AttackSpec("supplied", Attack(lambda x: x, THREATS, queries=True), proposals=proposals)
    return replace(plan, named=[*plan.named, spec])
