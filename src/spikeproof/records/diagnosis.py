"""The files of a diagnosis folder. A part that does not apply to the model is null or empty."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from spikeproof.records.atomic import replacing, write_json
from spikeproof.records.folders import HoldsOtherWork, guard_folder
from spikeproof.records.run import parse_record
from spikeproof.records.settings import validate
from spikeproof.records.text import read_text

FORMAT = 1
DIAGNOSIS = "diagnosis.json"
STEPS = "steps.npz"
PAGE = "diagnosis.html"

Matrix = list[list[float]]


class Subject(BaseModel):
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
    layers: dict[str, float | None]  # None for a layer without a gradient.
    cosines: Matrix


class Collinearity(BaseModel):
    batch_size: int
    by_logits: GradientSplit  # Eq. 15.
    by_spikes: GradientSplit  # Definition 1 with Eq. 10.
    in_train_mode: float | None = None  # By logits and with each batch's own statistics, as training logs it.


class Eigenvalues(BaseModel):
    """The largest of each matrix."""

    hessian: float
    gauss_newton: float


class SampleCurvature(BaseModel):
    index: int  # Into the test set.
    loss: float
    weights: Eigenvalues
    input: Eigenvalues
    eq5: float
    eq24: float
    eq44: float | None  # None where μ_eff is too small to divide by.
    jacobian_ratio: float  # K(x), μ_eff and η of Eq. 44.
    mu_eff: float
    eta: float


class Curvature(BaseModel):
    batch: Eigenvalues  # For the weights, of the mean loss over `samples`.
    samples: list[SampleCurvature]
    converged: bool
    eq24_exact: bool  # With many classes it is estimated from random probes.


class Kernels(BaseModel):
    """One layer of STOD's kernels. Times are of inference on one batch, and None if it leaves them out."""

    layer: str
    patch: int
    orthogonality_error: float
    cosines: Matrix
    parameters: int
    batch_size: int
    seconds_with: float | None
    seconds_without: float | None


class Firing(BaseModel):
    """One layer of neurons, or of ReLUs, which count as firing where they are positive."""

    layer: str
    neurons: int
    rate: float
    rates: list[float]  # Per step.
    dead: float
    saturated: float
    near_threshold: float | None = None
    distances: Histogram | None = None  # (u − θ) / θ


class LayerOperations(BaseModel):
    """Per sample, over all steps."""

    layer: str
    inputs: Literal["spikes", "summed spikes", "real"]
    acs: float
    macs: float
    unpooled_acs: (
        float | None
    )  # For summed spikes: the ACs that would replace the MACs, one per spike and synapse.


class Operations(BaseModel):
    layers: list[LayerOperations]
    acs: float
    macs: float
    picojoules: float
    unpooled_picojoules: float
    ac_picojoules: float
    mac_picojoules: float
    source: str


class RandomWeights(BaseModel):
    """One CTRW layer. `floor` bounds every σ, and `ceiling` their mean."""

    layer: str
    floor: float
    ceiling: float
    sigma_min: float
    sigma_mean: float
    sigma_max: float
    at_floor: float
    sigma_over_mu: float  # The median of σ / |μ|.
    sigmas: Histogram
    expected_cosine: float
    cosine: float
    cosines: Histogram


class Randomness(BaseModel):
    samples: int
    draws: int
    gradient_cosine: float | None  # None if the input's gradient is zero throughout.
    gradient_cosines: Histogram | None
    logit_deviation: float  # Of the true class's logit over draws, as the root mean square over samples.
    logit_offsets: Histogram
    agreement: float  # How often two draws give the same class.
    weights: list[RandomWeights]


class Diagnosis(BaseModel):
    """diagnosis.json."""

    format: int = FORMAT
    subject: Subject
    accuracy: float
    parameters: int
    collinearity: Collinearity | None
    curvature: Curvature | None
    kernels: list[Kernels]
    firing: list[Firing]
    operations: Operations
    randomness: Randomness | None
    notes: list[str]
    version: str
    kernel: str  # Of the timings. Everything else runs the neurons in plain PyTorch.
    device: str
    precision: str
    seconds: float
    sample_ids: list[int]


class StepViews(NamedTuple):
    """steps.npz, the STOD paper's Figure 4, one row per sample."""

    x: np.ndarray  # As the model takes it.
    y: np.ndarray
    inputs: np.ndarray  # [n, T, ...]: what the first layer gets at each step. T is 0 for a user's own model.
    gradients: np.ndarray  # [n, T, *x.shape[1:]]: what each step's logits add to the input's gradient.


def read_diagnosis(folder: Path) -> Diagnosis:
    path = folder / DIAGNOSIS
    return validate(Diagnosis, parse_record(read_text(path), FORMAT, path), str(path))


def guard_diagnosis_folder(folder: Path, subject: Subject, overwrite: bool) -> None:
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
