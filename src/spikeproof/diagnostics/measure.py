"""All the measurements of `spikeproof diagnose`, on one model and one choice of samples."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from spikeproof import progress
from spikeproof.devices import repeatable_convolutions
from spikeproof.diagnostics.collinearity import gtc
from spikeproof.diagnostics.curvature import measure_curvature
from spikeproof.diagnostics.firing import measure_firing
from spikeproof.diagnostics.layer_collinearity import measure_collinearity
from spikeproof.diagnostics.operations import count_operations
from spikeproof.diagnostics.orthogonality import measure_kernels
from spikeproof.diagnostics.randomness import is_random, measure_randomness
from spikeproof.diagnostics.step_views import step_views
from spikeproof.diagnostics.subset import Subset
from spikeproof.errors import InputError
from spikeproof.nn.backend import kernel_name, reference_kernels
from spikeproof.nn.modes import evaluating
from spikeproof.nn.random import fixed_draws
from spikeproof.records.diagnosis import Curvature, Diagnosis, DiagnosisSubject, Operations, StepViews

SHOWN_SAMPLES = 2
RANDOMNESS_SAMPLES = 32


@repeatable_convolutions(full_precision=True)
def measure_all(
    model: nn.Module, samples: Subset, subject: DiagnosisSubject, per_step_loss: bool = True
) -> tuple[Diagnosis, StepViews]:
    """Measure `model`, which lies on the samples' device, in eval mode. It is left as it was found."""
    start, seed, notes = time.perf_counter(), subject.seed, list[str]()
    parts: dict[str, Any] = {}
    with evaluating(model), fixed_draws(model, seed, "diagnosis", device=samples.device), torch.enable_grad():
        with reference_kernels():
            accuracy = measure_accuracy(model, samples)
            views = step_views(model, *samples.first(SHOWN_SAMPLES), per_step_loss, seed)
            progress.say("Counting spikes and operations")
            firing = measure_firing(model, samples.batches())
            operations = count_operations(model, samples.batches())
            steps, neuron_steps = views.gradients.shape[1], {len(f.rates) for f in firing if f.distances}
            if steps > 1 and neuron_steps <= {steps}:
                progress.say("Splitting the gradient over time")
                found = measure_collinearity(model, samples.whole_batches(), per_step_loss, seed)
                found.in_train_mode = _train_mode_gtc(model, samples, per_step_loss)
                parts["collinearity"] = found
            elif neuron_steps:
                notes.append(
                    "There is no GTC: it needs two or more steps, and `step_logits` for each of them."
                )
            x, y = samples.first(min(RANDOMNESS_SAMPLES, samples.batch_size))
            if is_random(model, x):
                progress.say("Comparing draws")
                parts["randomness"] = measure_randomness(model, x, y)
            parts["curvature"] = _curvature(model, samples, subject, notes)
        parts["kernels"] = measure_kernels(model, samples.first(samples.batch_size)[0])
    parts |= {"accuracy": accuracy, "firing": firing, "kernel": kernel_name(model, samples.device)}
    return as_diagnosis(model, samples, subject, operations, notes, start, **parts), views


def as_diagnosis(
    model: nn.Module,
    samples: Subset,
    subject: DiagnosisSubject,
    operations: Operations,
    notes: list[str],
    start: float,
    **parts: Any,
) -> Diagnosis:
    """The record of measurements that began at the time `start`. `parts` are its other fields."""
    if operations.uncounted:
        notes = [*notes, f"The operations and the energy leave out {', '.join(operations.uncounted)}."]
    absent: dict[str, Any] = {"collinearity": None, "curvature": None, "kernels": [], "randomness": None}
    return Diagnosis(
        subject=subject,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        operations=operations,
        notes=notes,
        version=version("spikeproof"),
        device=str(samples.device),
        precision=str(samples.first(1)[0].dtype).removeprefix("torch."),
        seconds=time.perf_counter() - start,
        sample_ids=samples.indices.tolist(),
        **(absent | parts),
    )


@torch.no_grad()
def measure_accuracy(model: Callable[[Tensor], Tensor], samples: Subset) -> float:
    correct = 0
    for x, y in samples.batches():
        logits = model(x)
        if not logits.isfinite().all():
            raise InputError(
                "The model's logits are not finite, so there is nothing to measure. Train it again."
            )
        correct += int((logits.argmax(1) == y).sum())
    return correct / len(samples)


def _train_mode_gtc(model: nn.Module, samples: Subset, per_step_loss: bool) -> float | None:
    """None for a single sample, which has no batch statistics."""
    # Leaving this block puts back eval mode.
    with evaluating(model):
        return gtc(model.train(), samples.whole_batches(), per_step_loss) if len(samples) > 1 else None


def _curvature(
    model: nn.Module, samples: Subset, subject: DiagnosisSubject, notes: list[str]
) -> Curvature | None:
    count = subject.curvature_samples
    if not count:
        return None
    progress.say("Finding the top eigenvalues")
    try:
        # PyTorch's fused attention has no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            return measure_curvature(
                model, *samples.first(count), samples.indices[:count].tolist(), subject.seed
            )
    except RuntimeError as error:
        # A user's own layer may have none either, which should not cost them the other measurements.
        notes.append(
            f"There is no curvature, because the second derivatives failed: {str(error).strip():.300}"
        )
        return None
