"""The diagnosis of a model on disk. It opens the model as an audit does, so that both name and hash it alike."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from spikeproof import usercode
from spikeproof.adapters.foreign import recording
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from spikeproof.devices import choose_device, repeatable_convolutions
from spikeproof.diagnostics.firing import foreign_firing, measure_firing
from spikeproof.diagnostics.graphs import measure_graph
from spikeproof.diagnostics.measure import as_diagnosis, measure_accuracy, measure_all
from spikeproof.diagnostics.operations import count_operations
from spikeproof.diagnostics.subset import Subset
from spikeproof.errors import InputError
from spikeproof.graph.run import GraphNetwork
from spikeproof.hashing import model_hash
from spikeproof.nn.backend import reference_kernels
from spikeproof.opening import open_driven
from spikeproof.records.diagnosis import (
    Diagnosis,
    DiagnosisSubject,
    StepViews,
    guard_diagnosis_folder,
    write_diagnosis,
)
from spikeproof.records.folders import working_in
from spikeproof.reporting.diagnosis.page import write_page

FOREIGN_BATCH = 16
ONLY_FOR_RUNS = "Gradients, curvature and randomness are measured only for the float network of a run folder."


def diagnose_run(
    target: str | Path,
    out: Path,
    *,
    samples: int,
    curvature_samples: int,
    seed: int = 0,
    data: Any = None,
    weights: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    code: Any = (),
    device: str | None = None,
    overwrite: bool = False,
    **flags: Any,
) -> Diagnosis:
    """Diagnose a run folder, a NIR file or `file.py:factory` into `out`. `flags` say how to drive the latter."""
    where = choose_device(device)
    named = {"data": data, "weights": weights, "settings": settings, "code": code}
    opened, driven = open_driven(target, **named, device=where, batch_size=FOREIGN_BATCH, **flags)
    run, model, dataset, options = opened.run, opened.model, driven.dataset, driven.driving
    is_graph = isinstance(model, GraphNetwork) and not options.given
    if run and options.given:
        raise InputError(f"{target} is a run folder. The flags for your own model go with model.py:build.")
    adapter = ForeignAdapter(model, options, driven.spec.named_order)
    with nullcontext() if run else usercode.search_path(str(target)):
        # GTC depends on the batch's size, so it is measured at the size that the run was trained with.
        chosen = Subset.choose(
            dataset.test, samples, seed, run.recipe.batch_size if run else FOREIGN_BATCH, where
        )
        subject = DiagnosisSubject(
            model=opened.label,
            model_hash=model_hash(model),
            data=dataset.name,
            data_hash=dataset.content_hash,
            classes=run.facts.classes if run else dataset.classes,
            events=dataset.events,
            settings=opened.settings,
            samples=len(chosen),
            curvature_samples=min(curvature_samples, len(chosen)) if run and not is_graph else 0,
            seed=seed,
        )
        with working_in(out):
            guard_diagnosis_folder(out, subject, overwrite)
            views = StepViews(*[np.zeros(0)] * len(StepViews._fields))
            if is_graph:
                diagnosis = _measure_graph(model, chosen, subject, list(opened.notes))
            elif run:
                diagnosis, views = measure_all(model, chosen, subject, run.recipe.loss == "per-step")
            else:
                diagnosis = _measure_foreign(adapter, chosen, subject, list(opened.notes))
            write_diagnosis(out, diagnosis, views)
            write_page(diagnosis, views, out)
    return diagnosis


@repeatable_convolutions(full_precision=True)
def _measure_graph(model: Any, samples: Subset, subject: DiagnosisSubject, notes: list[str]) -> Diagnosis:
    start = time.perf_counter()
    firing, operations = measure_graph(model, samples)
    parts = {"accuracy": measure_accuracy(model, samples), "firing": firing, "kernel": "reference"}
    diagnosis = as_diagnosis(model, samples, subject, operations, [*notes, ONLY_FOR_RUNS], start, **parts)
    return diagnosis.model_copy(update={"parameters": sum(tensor.numel() for tensor in model.buffers())})


@repeatable_convolutions(full_precision=True)
def _measure_foreign(
    adapter: ForeignAdapter, samples: Subset, subject: DiagnosisSubject, notes: list[str]
) -> Diagnosis:
    start, model = time.perf_counter(), adapter.model
    with adapter.prepared(samples.first(3)[0], FOREIGN_BATCH, len(subject.classes)), reference_kernels():
        probe, forward = adapter.probe, adapter.deployed

        def batches() -> Any:
            """As the model runs them, with the copies that fill a batch that is too small."""
            for indices in samples.indices.split(adapter.fixed_batch or FOREIGN_BATCH):
                filled = indices[torch.arange(probe.passes.driver.filled_size(len(indices))) % len(indices)]
                yield samples.split.take(filled).to(samples.device, adapter.dtype), None

        with adapter.draw(subject.seed):
            accuracy = measure_accuracy(forward, samples)
            operations = count_operations(model, batches(), forward)
            firing = foreign_firing(recording.fired(probe, x) for x, _ in batches())
            ours = measure_firing(model, batches(), forward)
        firing += [layer for layer in ours if layer.spiking or not probe.spike_map.layers]
        notes += [*adapter.notes, *recording.caveats(probe.spike_map), ONLY_FOR_RUNS]
        parts = {"accuracy": accuracy, "firing": firing, "kernel": adapter.kernel()}
    return as_diagnosis(model, samples, subject, operations, notes, start, **parts)
