"""The page that `spikeproof diagnose` writes, and its headline figures."""

from pathlib import Path

from spikeproof.records.diagnosis import PAGE, Diagnosis, StepViews
from spikeproof.reporting.diagnosis import activity, draws, gradients
from spikeproof.reporting.document.blocks import Block, Document, Facts, Notice, Section
from spikeproof.reporting.document.tables import cell_text
from spikeproof.reporting.formats import files, html

NOT_ROBUSTNESS = (
    "These figures describe the network. None of them shows that it is robust: only an audit can."
)


def write_page(diagnosis: Diagnosis, views: StepViews, folder: Path) -> None:
    subject = diagnosis.subject
    parts: dict[str, list[Block]] = {
        "At a glance": [Facts(headlines(diagnosis)), NOT_ROBUSTNESS],
        "Gradient collinearity": gradients.collinearity_blocks(diagnosis.collinearity),
        "Inputs and gradients by step": gradients.step_blocks(views, subject) if len(views.x) else [],
        "Curvature": gradients.curvature_blocks(diagnosis.curvature),
        "STOD's kernels": activity.kernel_blocks(diagnosis),
        "Firing" if _spikes(diagnosis) else "Activity": activity.firing_blocks(diagnosis.firing),
        "Operations and energy": activity.operation_blocks(diagnosis.operations),
        "Randomness": draws.randomness_blocks(diagnosis.randomness),
        "What ran": [_facts(diagnosis)],
    }
    document = Document(
        "Diagnosis",
        subject.model,
        [Section(title, blocks) for title, blocks in parts.items() if blocks],
        f"{subject.data}; {subject.samples:,} test samples, in eval mode.",
        [Notice("caution", "Not everything could be measured.", diagnosis.notes)] if diagnosis.notes else [],
    )
    files.write(folder / PAGE, html.document(document), overwrite=True)


def headlines(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    pairs = [("Accuracy on these samples", f"{diagnosis.accuracy:.1%}")]
    if collinearity := diagnosis.collinearity:
        pairs.append(("GTC, split by logits", f"{collinearity.by_logits.gtc:.2f}"))
        pairs.append(("GTC, split by spikes", f"{collinearity.by_spikes.gtc:.2f}"))
        if collinearity.in_train_mode is not None:
            pairs.append(("GTC in train mode", f"{collinearity.in_train_mode:.2f}"))
    if curvature := diagnosis.curvature:
        pairs.append(("Top Hessian eigenvalue", cell_text(curvature.batch.hessian)))
        pairs.append(("Top Gauss–Newton eigenvalue", cell_text(curvature.batch.gauss_newton)))
    if layers := diagnosis.firing:
        neurons = sum(layer.neurons for layer in layers)
        rate = sum(layer.rate * layer.neurons for layer in layers) / neurons
        dead = sum(layer.dead * layer.neurons for layer in layers) / neurons
        pairs.append(("Firing rate" if _spikes(diagnosis) else "Active ReLUs", f"{rate:.1%}"))
        pairs.append(("Dead neurons", f"{dead:.1%}"))
    operations = diagnosis.operations
    pairs.append(("Operations per sample", f"{operations.acs:,.0f} AC, {operations.macs:,.0f} MAC"))
    pairs.append(("Energy per sample", activity.energy_text(operations)))
    if (randomness := diagnosis.randomness) and randomness.gradient_cosine is not None:
        pairs.append(("Gradient cosine across draws", f"{randomness.gradient_cosine:.2f}"))
    return pairs


def _spikes(diagnosis: Diagnosis) -> bool:
    return any(layer.spiking for layer in diagnosis.firing)


def _facts(diagnosis: Diagnosis) -> Facts:
    subject, ours = diagnosis.subject, any(layer.distances for layer in diagnosis.firing)
    pairs = {
        "Parameters": f"{diagnosis.parameters:,}",
        "Settings": ", ".join(f"{key} = {value}" for key, value in subject.settings.items()),
        "Seed": str(subject.seed),
        "Kernel": f"reference; {diagnosis.kernel} in timings" if ours else diagnosis.kernel,
        "Device": diagnosis.device,
        "Precision": diagnosis.precision,
        "Time": f"{diagnosis.seconds:,.1f} s",
        "spikeproof": diagnosis.version,
        "Data hash": subject.data_hash,
        "Model hash": subject.model_hash,
    }
    return Facts([(name, value) for name, value in pairs.items() if value])
