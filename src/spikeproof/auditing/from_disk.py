"""The audit of a model on disk, which the command line, the demo and the studies share."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

from spikeproof import progress, usercode
from spikeproof.adapters import adapter_for
from spikeproof.auditing.audit import conduct
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.setup.case import Case, build_case
from spikeproof.auditing.setup.memory import LARGEST_BATCH
from spikeproof.auditing.setup.options import AuditOptions, split_options
from spikeproof.auditing.setup.supplied import read_supplied
from spikeproof.data.dataset import Dataset
from spikeproof.devices import choose_device
from spikeproof.errors import InputError, is_out_of_memory
from spikeproof.opening import NO_FLAGS, Opened, open_driven, open_target
from spikeproof.ranks import joined_ranks
from spikeproof.records.audit import Subject
from spikeproof.records.folders import HoldsOtherWork
from spikeproof.records.run import weights_hash
from spikeproof.reporting.audits.entries import DEFAULT_PARENT

# A rank without a piece waits for the slowest one, which may take far longer than NCCL's ten minutes.
LONGEST_WAIT = timedelta(days=7)


def audit_run(
    target: str | Path,
    out: str | Path | None = None,
    *,
    eps: Any = None,
    data: Any = None,
    split: str = "test",
    weights: Path | None = None,
    source: str | Path | None = None,
    adversarial: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Any = (),
    label: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> AuditResult:
    """Audit a run folder, a NIR file or `file.py:factory` into `out`, by default a folder of its own under audits/.

    `settings` change the run's recipe for inference. `options` are those of `spikeproof.audit`.
    """
    own = {key: options.pop(key) for key in AuditOptions.model_fields if key in options}
    chosen, where = split_options(own)[0], choose_device(device)
    named = {"data": data, "weights": weights, "settings": settings, "code": code, "split": split}
    opened, driven = open_driven(target, **named, device=where, batch_size=chosen.batch_size, **options)
    run, adapter, dataset = opened.run, driven.adapter, driven.dataset
    if run and own.get("norm") is None and not chosen.asynchronous:
        chosen.norm = run.recipe.norm
    if run and eps is None and run.recipe.norm == chosen.norm and not chosen.asynchronous:
        eps = run.eps
    subject = subject_of(opened, dataset, label)
    transfer_from = None if source is None else open_target(source, None, NO_FLAGS, {}, code)
    case = build_case(
        adapter,
        dataset,
        chosen,
        subject,
        eps=eps,
        source=adapter_for(transfer_from.model.to(where)) if transfer_from else None,
        supplied=read_supplied(adversarial, driven.spec) if adversarial else None,
        notes=opened.notes,
        run=run.folder if run else None,
    )
    # A user's model may import its helpers only when it runs.
    with joined_ranks(where, LONGEST_WAIT), nullcontext() if run else usercode.search_path(str(target)):
        try:
            if out is not None:
                return conduct(case, Path(out), overwrite)
            return _conduct_in_own_folder(case, target, overwrite)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            automatic = where.type == "cuda" and "batch_size" not in chosen.model_fields_set
            size = f"up to {LARGEST_BATCH}" if automatic else chosen.batch_size
            raise InputError(
                f"{where} ran out of memory at a batch size of {size}. "
                "Give a smaller --batch-size, with --overwrite to replace the unfinished audit."
            ) from None


def subject_of(opened: Opened, dataset: Dataset, label: str | None = None) -> Subject:
    run = opened.run
    return Subject(
        model=label or opened.label,
        weights_hash=weights_hash(run.folder) if run else None,
        data=dataset.name,
        split=dataset.split_name,
        split_hash=dataset.split_hash,
        classes=run.facts.classes if run else [],
        settings=opened.settings,
    )


def _conduct_in_own_folder(case: Case, target: str | Path, overwrite: bool) -> AuditResult:
    """An audit of the model as it was before an edit keeps its folder, and this one takes the next."""
    name = re.sub(r"[^\w-]+", "-", Path(target).resolve().name).strip("-")[:60]
    known = [DEFAULT_PARENT / f"{name}-{fingerprint[:8]}" for fingerprint in case.fingerprints()]
    first = folder = next(filter(Path.exists, known), known[0])
    numbers = count(2)
    while True:
        try:
            return conduct(case, folder, overwrite)
        except HoldsOtherWork:
            progress.say(f"{folder} holds an audit of this model as it was before.")
            folder = first.with_name(f"{first.name}-{next(numbers)}")
