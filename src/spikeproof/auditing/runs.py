"""The audit of a model on disk, which the command line, the demo and the studies share."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from spikeproof import usercode
from spikeproof.auditing.case import Case, make_plan, with_supplied
from spikeproof.auditing.engine import conduct
from spikeproof.auditing.options import split_options
from spikeproof.auditing.result import AuditResult
from spikeproof.auditing.runner import Samples
from spikeproof.auditing.supplied import read_supplied
from spikeproof.auditing.targets import NO_FLAGS, adapter_for, labelled_for, open_data, open_target
from spikeproof.data.sampling import balanced_indices
from spikeproof.devices import choose_device, joined_ranks
from spikeproof.errors import InputError, is_out_of_memory
from spikeproof.records.audit import Subject
from spikeproof.records.run import weights_hash
from spikeproof.reporting.entries import DEFAULT_PARENT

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
    """Audit a run folder or `file.py:factory` into `out`, by default a folder of its own under audits/.

    `settings` change the run's recipe for inference. `options` are those of `spikeproof.audit`.
    """
    chosen, wrapping = split_options(options)
    where = choose_device(device)
    opened = open_target(target, weights, wrapping, settings or {}, code)
    dataset = open_data(opened, data, settings or {}, split)
    adapter = adapter_for(opened.model.to(where), wrapping)
    if not (opened.run or wrapping.population):
        with usercode.search_path(str(target)):
            dataset = labelled_for(adapter, dataset, chosen.batch_size)
    test = dataset.test
    index = balanced_indices(test.labels, chosen.samples, chosen.seed)
    batches = test.batches(index.split(chosen.batch_size))
    samples = Samples(torch.cat([x.cpu() for x, _ in batches]), test.labels[index], index)
    recipe = opened.run.recipe if opened.run else None
    if recipe and options.get("norm") is None:
        chosen.norm = recipe.norm
    plan = make_plan(chosen, eps, samples.x, recipe.eps if recipe and recipe.norm == chosen.norm else None)
    if adversarial is not None:
        plan = with_supplied(plan, samples, *read_supplied(adversarial), len(test))
    subject = Subject(
        model=label or opened.label,
        weights_hash=weights_hash(opened.run.folder) if opened.run else None,
        data=dataset.name,
        split=dataset.split_name,
        split_hash=dataset.split_hash,
        classes=opened.run.facts.classes if opened.run else dataset.classes,
        events=dataset.events,
        settings=opened.settings,
    )
    stand_in = None
    if source is not None:
        stand_in = adapter_for(open_target(source, None, NO_FLAGS, {}, code).model.to(where), NO_FLAGS)
    run_folder = opened.run.folder if opened.run else None
    case = Case(adapter, samples, plan, subject, stand_in, run_folder, [*opened.notes, *dataset.notes])
    # A user's model may import its helpers only when it runs.
    with (
        joined_ranks(where, LONGEST_WAIT),
        nullcontext() if opened.run else usercode.search_path(str(target)),
    ):
        try:
            return conduct(case, Path(out) if out is not None else _default_folder(target, case), overwrite)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"{where} ran out of memory at a batch size of {chosen.batch_size}. "
                "Give a smaller --batch-size, with --overwrite to replace the unfinished audit."
            ) from None


def _default_folder(target: str | Path, case: Case) -> Path:
    name = re.sub(r"[^\w-]+", "-", Path(target).resolve().name).strip("-")[:60]
    return DEFAULT_PARENT / f"{name}-{case.fingerprint()[:8]}"
