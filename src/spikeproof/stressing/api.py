"""The stress test of a model in memory or on disk."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import nn

from spikeproof import usercode
from spikeproof.adapters.driving import Driven, settle, split_flags
from spikeproof.auditing.from_disk import subject_of
from spikeproof.auditing.setup.samples import choose_samples, described
from spikeproof.data import leaks
from spikeproof.devices import choose_device
from spikeproof.errors import InputError
from spikeproof.hashing import digest, model_hash
from spikeproof.opening import data_for, open_driven
from spikeproof.records.audit import Subject
from spikeproof.records.flags import Flags
from spikeproof.records.settings import validate
from spikeproof.stressing.measure import measure
from spikeproof.stressing.plan import Requirement, StressOptions, plan_sweeps
from spikeproof.stressing.result import StressResult, guard_stress_folder


def stress(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    conditions: str | Sequence[str] | None = None,
    samples: int | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **flags: Unpack[Flags],
) -> StressResult:
    """Measure accuracy under noise and faults, as in `conditions=["background=0.5,1"]`. The rest is as in `audit`."""
    options = stress_options(
        conditions=conditions, samples=samples, repeats=repeats, seed=seed, batch_size=batch_size
    )
    reading, driving = split_flags(flags)
    with torch.inference_mode(False):
        driven = settle(model, data_for(model, x, y, reading, options.samples), driving, options.batch_size)
        subject = Subject(model=type(model).__name__, settings=driving.given)
        return _conduct(driven, subject, options, None if out is None else Path(out).expanduser(), overwrite)


def stress_target(
    target: str | Path,
    out: Path,
    options: StressOptions,
    required: Sequence[Requirement] = (),
    *,
    device: str | None = None,
    overwrite: bool = False,
    **opening: Any,
) -> StressResult:
    """Test a run folder, a NIR file or `file.py:factory`. `opening` goes to `open_driven`."""
    plan_sweeps(options)  # Refuses a misspelt condition before anything is loaded.
    opened, driven = open_driven(
        target, device=choose_device(device), batch_size=options.batch_size, **opening
    )
    with nullcontext() if opened.run else usercode.search_path(str(target)):
        return _conduct(
            driven, subject_of(opened, driven.dataset), options, out, overwrite, required, opened.notes
        )


def stress_options(**given: Any) -> StressOptions:
    """None means the default."""
    return validate(StressOptions, {k: v for k, v in given.items() if v is not None}, "Stress options")


def _conduct(
    driven: Driven,
    subject: Subject,
    options: StressOptions,
    out: Path | None,
    overwrite: bool,
    required: Sequence[Requirement] = (),
    notes: Sequence[str] = (),
) -> StressResult:
    dataset = driven.dataset
    if dataset.leak:
        raise InputError(f"{dataset.leak} {leaks.REMEDY}")
    samples = choose_samples(dataset, options.samples, options.seed, options.batch_size)
    subject = described(subject, driven.adapter, dataset)
    subject.model_hash, subject.data_hash = model_hash(driven.adapter.model), digest(samples.x, samples.y)
    subject.shape = tuple(samples.x.shape[1:])
    # A requirement only adds points, so the same test may be gated otherwise without --overwrite.
    choices = (plan_sweeps(options), options.repeats, options.seed)
    fingerprint = digest(subject.model_hash, subject.settings, subject.data_hash, choices)
    if out is not None:
        guard_stress_folder(out, fingerprint, overwrite)
    record = measure(
        driven, samples, plan_sweeps(options, required), options, subject, [*notes, *dataset.notes]
    )
    record.fingerprint = fingerprint
    result = StressResult(record)
    if out is not None:
        result.save(out, overwrite)
    return result
