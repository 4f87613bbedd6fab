"""The diagnosis of a run on disk. It opens the run as an audit does, so that both name and hash it alike."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from spikeproof.adapters.foreign.options import ForeignOptions
from spikeproof.auditing.setup.opening import open_target
from spikeproof.devices import choose_device
from spikeproof.diagnostics.measure import measure_all
from spikeproof.diagnostics.subset import Subset
from spikeproof.hashing import model_hash
from spikeproof.records.diagnosis import Diagnosis, DiagnosisSubject, guard_diagnosis_folder, write_diagnosis
from spikeproof.records.folders import working_in
from spikeproof.reporting.diagnosis.page import write_page
from spikeproof.runs.run import Run


def diagnose_run(
    folder: Path,
    out: Path,
    *,
    samples: int,
    curvature_samples: int,
    seed: int = 0,
    data: Any = None,
    settings: Mapping[str, Any] | None = None,
    code: Any = (),
    device: str | None = None,
    overwrite: bool = False,
) -> Diagnosis:
    """Write diagnosis.json, steps.npz and diagnosis.html into `out`."""
    run, where = Run(folder), choose_device(device)
    opened, dataset = (
        open_target(folder, None, ForeignOptions(), settings or {}, code),
        run.dataset(data, settings),
    )
    # GTC depends on the batch's size, so it is measured at the size that the run was trained with.
    chosen = Subset.choose(dataset.test, samples, seed, run.recipe.batch_size, where)
    subject = DiagnosisSubject(
        model=opened.label,
        model_hash=model_hash(opened.model),
        data=dataset.name,
        data_hash=dataset.content_hash,
        classes=run.facts.classes,
        events=dataset.events,
        settings=opened.settings,
        samples=len(chosen),
        curvature_samples=min(curvature_samples, len(chosen)),
        seed=seed,
    )
    with working_in(out):
        guard_diagnosis_folder(out, subject, overwrite)
        diagnosis, views = measure_all(opened.model.to(where), chosen, subject, run.recipe.loss == "per-step")
        write_diagnosis(out, diagnosis, views)
        write_page(diagnosis, views, out)
    return diagnosis
