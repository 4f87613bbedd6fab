"""The files of a diagnosis folder. A part that does not apply to the model is null or empty."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from spikeproof.records.atomic import replacing, write_json
from spikeproof.records.folders import HoldsOtherWork, guard_folder
from spikeproof.records.text import read_record

FORMAT = 1
DIAGNOSIS = "diagnosis.json"
STEPS = "steps.npz"
PAGE = "diagnosis.html"

Matrix = list[list[float]]


class DiagnosisSubject(BaseModel):
    """What was diagnosed. Two diagnoses with equal subjects differ only in their timings."""

    model: str
    model_hash: str
    data: str
    data_hash: str
    classes: list[str]
    events: bool
    settings: dict[str, str]
    samples: int
    curvature_samples: int
    seed: int


class Histogram(BaseModel):
    """The outer bins also hold whatever lies beyond them."""

    edges: list[float]
    shares: list[float]


class GradientSplit(BaseModel):
    """GTC (Eq. 4) over all weights and per layer, and Eq. 3 for every pair of steps."""

    gtc: float
    """The mean cosine between the steps' components of the weights' gradient (Eq. 4)."""
    layers: dict[str, float | None]
    """The same for each layer, or null for a layer without a gradient."""
    cosines: Matrix
    """The cosine for every pair of steps (Eq. 3)."""


class Collinearity(BaseModel):
    batch_size: int
    """The size of the batches, which is the one that the run was trained with."""
    by_logits: GradientSplit
    """Step t gets what comes back from the logits of step t (Eq. 15)."""
    by_spikes: GradientSplit
    """Step t gets what comes back from step t of the next spikes above each weight (Definition 1, Eq. 10)."""
    in_train_mode: float | None = None
    """GTC by logits, with batch norm on each batch's own statistics, as training logs it."""


class Eigenvalues(BaseModel):
    """The largest of each matrix."""

    hessian: float
    """The Hessian's largest eigenvalue."""
    gauss_newton: float
    """The largest eigenvalue of its Gauss–Newton part."""


class SampleCurvature(BaseModel):
    index: int
    """The sample's position in the test set."""
    loss: float
    """The cross-entropy of its mean logits."""
    weights: Eigenvalues
    """The curvature in the weights."""
    input: Eigenvalues
    """The curvature in the input."""
    eq5: float
    """The paper's approximation of Eq. 24 by GTC. It is no bound."""
    eq24: float
    """A true bound on the weights' Gauss–Newton eigenvalue."""
    eq44: float | None
    """A true bound on the input's Hessian eigenvalue, with β = 1 and a batch of one. Null if μ_eff is too
    small.
    """
    jacobian_ratio: float
    """K(x) of Eq. 44."""
    mu_eff: float
    """μ_eff of Eq. 44."""
    eta: float
    """η of Eq. 44."""


class Curvature(BaseModel):
    batch: Eigenvalues
    """The curvature in the weights, of the mean loss over `samples`."""
    samples: list[SampleCurvature]
    """The figures for each sample."""
    converged: bool
    """Whether every power iteration reached a residual of 0.1% within 100 products."""
    eq24_exact: bool
    """False past 32 classes, where Eq. 24 is estimated from 32 random probes."""


class Kernels(BaseModel):
    """One layer of STOD's kernels."""

    layer: str
    patch: int
    orthogonality_error: float
    """The largest entry of |OᵀO − I|."""
    cosines: Matrix
    """The cosines between the steps' kernels."""
    parameters: int
    """The T(Cp²)² parameters that they add (Eq. 47)."""
    batch_size: int
    seconds_with: float | None
    """The median time of five passes over one batch, or null if inference leaves the kernels out."""
    seconds_without: float | None
    """The same without the kernels. The first layer then runs once, and not once per step."""


class Firing(BaseModel):
    """One layer of neurons, or of ReLUs, which count as firing where they are positive."""

    layer: str
    neurons: int
    """The layer's number of neurons. A neuron is one channel at one position."""
    rate: float
    """The share of neurons that fire at a step."""
    rates: list[float]
    """That share for each step."""
    dead: float
    """The share that never fired on these samples."""
    saturated: float
    """The share that fired at every step."""
    near_threshold: float | None = None
    """The share of membranes within θ/2 of the threshold."""
    distances: Histogram | None = None
    """A histogram of (u − θ) / θ before the reset. Only spikeproof's own neurons have one."""
    foreign: bool = False
    """Whether these are neurons of another library, or hand-made. Several spikes in a step count as one."""

    @property
    def spiking(self) -> bool:
        return self.foreign or self.distances is not None


class LayerOperations(BaseModel):
    """Per sample, over all steps."""

    layer: str
    inputs: Literal["spikes", "summed spikes", "real"]
    """`spikes` if every input was 0, 1 or −1. `summed spikes` for event counts, and for averages or sums of up to
    64 spikes. Otherwise `real`.
    """
    acs: float
    """Accumulates: one for each incoming spike and each weight that it reaches."""
    macs: float
    """Dense multiply-accumulates, for inputs that are not single spikes."""
    unpooled_acs: float | None
    """For summed spikes, the accumulates that would replace the MACs if each spike were sent alone."""


class Operations(BaseModel):
    layers: list[LayerOperations]
    """The operations of each layer, for one sample and over all steps."""
    acs: float
    macs: float
    picojoules: float
    """The energy of those operations."""
    unpooled_picojoules: float
    """The energy if summed spikes were sent one by one."""
    ac_picojoules: float
    """The cost that is assumed for an accumulate."""
    mac_picojoules: float
    """The cost that is assumed for a multiply-accumulate."""
    source: str
    """Where those costs come from."""
    uncounted: list[str] = []
    """Operations of the model that may hold products, and that are missing from these figures."""


class RandomWeights(BaseModel):
    """One CTRW layer."""

    layer: str
    floor: float
    """The bound in force on every σ."""
    ceiling: float
    """The bound in force on their mean."""
    sigma_min: float
    sigma_mean: float
    sigma_max: float
    at_floor: float
    """The share of σ that lie on the floor."""
    sigma_over_mu: float
    """The median of σ / |μ|."""
    sigmas: Histogram
    expected_cosine: float
    """Σμ² / (Σμ² + Σσ²), the cosine to expect between two draws of the weights."""
    cosine: float
    """That cosine as measured. CTRW's floor is meant to limit it."""
    cosines: Histogram


class Randomness(BaseModel):
    samples: int
    draws: int
    gradient_cosine: float | None
    """The mean cosine between the input's gradients under two draws, or null if they are all zero."""
    gradient_cosines: Histogram | None
    logit_deviation: float
    """The deviation of the true class's logit over draws. CTRW's ceiling is meant to limit it."""
    logit_offsets: Histogram
    agreement: float
    """How often two draws give the same class."""
    weights: list[RandomWeights]
    """Each CTRW layer."""


class Diagnosis(BaseModel):
    """diagnosis.json."""

    format: int = FORMAT
    subject: DiagnosisSubject
    """What was diagnosed."""
    accuracy: float
    """The accuracy on the diagnosed samples."""
    parameters: int
    collinearity: Collinearity | None
    """Gradient temporal collinearity (GTC)."""
    curvature: Curvature | None
    """Eigenvalues of the loss, and the STOD paper's bounds on them."""
    kernels: list[Kernels]
    """Each layer of STOD's kernels."""
    firing: list[Firing]
    """Each layer of neurons. A network without neurons reports its ReLUs."""
    operations: Operations
    """Arithmetic and its energy."""
    randomness: Randomness | None
    """How a randomized model varies, over 16 draws on each of up to 32 samples."""
    notes: list[str]
    """What was left out, and why."""
    version: str
    kernel: str
    """The code that ran the neurons for the timings. Everything else runs them in plain PyTorch."""
    device: str
    precision: str
    seconds: float
    sample_ids: list[int]


class StepViews(NamedTuple):
    """steps.npz, the STOD paper's Figure 4, one row per sample."""

    x: np.ndarray
    """The sample, as the model takes it."""
    y: np.ndarray
    """Its label."""
    inputs: np.ndarray
    """`[n, T, ...]`: what the first layer gets at each step. T is 0 for a user's own model."""
    gradients: np.ndarray
    """`[n, T, ...]`: what each step's logits add to the input's gradient."""


def read_diagnosis(folder: Path) -> Diagnosis:
    return read_record(Diagnosis, folder / DIAGNOSIS)


def guard_diagnosis_folder(folder: Path, subject: DiagnosisSubject, overwrite: bool) -> None:
    """A diagnosis replaces only an earlier one, and without `overwrite` only one of the same subject."""
    if guard_folder(folder, {DIAGNOSIS: lambda path: read_diagnosis(path.parent)}, (STEPS, PAGE)):
        earlier = read_diagnosis(folder).subject
        if not overwrite and (changed := [key for key, value in subject if getattr(earlier, key) != value]):
            raise HoldsOtherWork(
                f"{folder} holds a diagnosis that differs in {', '.join(changed)}. "
                "Choose another folder with --out, or give --overwrite to replace it."
            )


def write_diagnosis(folder: Path, diagnosis: Diagnosis, views: StepViews) -> None:
    """The record goes first, so that the same command may finish the folder after a kill."""
    write_json(folder / DIAGNOSIS, diagnosis.model_dump())
    with replacing(folder / STEPS) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, **views._asdict())
