"""The files of an audit folder, as far as they can be read without PyTorch. Accuracies are fractions."""

import zipfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from spikeproof.errors import InputError
from spikeproof.records.input import InputSpec
from spikeproof.records.text import read_record

FORMAT = 1
AUDIT = "audit.json"
ADVERSARIAL = "adversarial.npz"
REPORT = "report.html"

Norm = Literal["linf", "l2", "l0", "shift"]
Role = Literal["literature", "named", "cascade", "probe", "escalation", "protocol"]


class Accuracy(BaseModel):
    """An accuracy with its 95% Wilson interval, which covers the choice of samples."""

    accuracy: float
    """The share of right answers, from 0 to 1."""
    low: float
    """The interval's lower end."""
    high: float
    """The interval's upper end."""


class ThreatRecord(BaseModel):
    """What the attacker was allowed to do."""

    norm: Norm
    """How a change is measured."""
    eps: float
    """The greatest change, in the input's units."""
    channel_eps: list[float] | None = None
    """That of each channel, if they differ. `eps` is then the largest, and a curve keeps their proportions."""
    asynchronous: bool = False
    """Whether events ran one by one, in an order within each frame that the attacker chose."""

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, usual: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A plain threat is its norm and its ε, which programs compare as a whole."""
        return {key: value for key, value in usual(self).items() if value or key == "eps"}


class ActivityRecord(BaseModel):
    """The most work that any allowed input can cause, over the certified samples."""

    spikes: int
    """The spikes of all neurons for one sample."""
    synaptic_operations: int
    """How often a spike or an input event reaches a neuron, for one sample."""
    synaptic_operations_per_step: int
    """Those of the busiest layer within one step."""

    def __str__(self) -> str:
        return (
            f"{self.spikes:,} spikes and {self.synaptic_operations:,} synaptic operations a sample, "
            f"and {self.synaptic_operations_per_step:,} in one layer and step"
        )


class AttackRecord(BaseModel):
    """What one attack achieved and cost."""

    name: str
    """The attack with its settings, as `--attacks` takes it."""
    attacked: int
    """The number of samples that it ran on."""
    broken: int
    """The number that it broke."""
    forward: int
    """Its forward passes, counted for each sample."""
    backward: int
    """Its backward passes, counted likewise."""
    seconds: float
    """How long it ran."""
    added: int = 0
    """The number that it broke and no earlier attack had broken."""
    accuracy: float | None = None
    """The accuracy under this attack alone, if it ran on every sample."""
    role: Role = "cascade"
    """Why it ran."""
    gradient: str | None = None
    """Its spike gradient, or null for the model's own."""
    rejected: int = 0
    """The number of its inputs that lay outside the budget or the range, and did not count."""


class UnboundedRecord(AttackRecord):
    """An attack with no bound on ε, and the median size of the changes that fooled the model."""

    median_linf: float | None = None
    """The median size of those changes in L∞."""
    median_l2: float | None = None
    """Their median size in L2."""
    median_l0: float | None = None
    """The median number of entries that changed."""


class Check(BaseModel):
    """A self-check. One that failed and was not `resolved` by its `escalation` makes the audit untrusted."""

    name: str
    """Which check this is."""
    passed: bool
    """Whether it passed at once."""
    detail: str
    """What it found."""
    escalation: str | None = None
    """What the audit did when it failed."""
    resolved: bool = False
    """Whether that settled the matter."""
    remedy: str | None = None
    """What the user can do."""

    @property
    def in_doubt(self) -> bool:
        return not (self.passed or self.resolved)


class DrawsPoint(BaseModel):
    """Accuracy under one attack whose gradients are averaged over `draws` draws."""

    draws: int
    """The number of draws in each gradient."""
    accuracy: float
    """The accuracy that was left."""


class Resubmission(BaseModel):
    """Accuracy left when the attacker may send the same input `tries` times: the mean of p to that power."""

    tries: int
    """How often the input may be sent."""
    accuracy: float
    """The chance that every answer is right."""


class Protocols(BaseModel):
    """A randomized model's accuracy under each way of scoring it. `averaged` is the headline."""

    known: Accuracy | None = None
    """PGD-20 knows the draw that will score its input."""
    redraw: Accuracy | None = None
    """PGD-20 attacks one draw and is scored on others, as in the CTRW paper."""
    fresh: Accuracy | None = None
    """PGD-20 sees one new draw at each step."""
    averaged: Accuracy
    """The worst of all attacks, with gradients averaged over many draws."""
    resubmissions: list[Resubmission] = []
    """The headline's inputs are sent several times, and one wrong answer is enough."""
    draws: list[DrawsPoint] = []
    """SA-PGD with more and more draws in each gradient. A flat end shows that the attack has converged."""
    scoring_draws: int
    """The number of draws that scored each input."""


class CurvePoint(BaseModel):
    """Everything that was measured at one ε. The other fields mean what they do at the top level."""

    eps: float
    """The budget."""
    robust: Accuracy
    certified: Accuracy | None = None
    literature: dict[str, float] = {}
    attacks: list[AttackRecord] = []
    protocols: Protocols | None = None


class ClassAccuracy(BaseModel):
    """The accuracies on the audited samples of one class, at the largest ε."""

    label: int
    """The class, as a position in `subject.classes`."""
    samples: int
    """The number of its samples that were audited."""
    clean: float
    """Their accuracy without an attack."""
    robust: float
    """Their audited accuracy."""
    certified: float | None = None
    """Their certified accuracy, or null where the audit has none."""


class SpikingLayers(BaseModel):
    """Whether the attacks could reach the model's spikes."""

    found: int = 0
    """The number of spiking layers that were found."""
    swapped: int = 0
    """The number whose backward pass was swapped."""
    unreached: list[str] = []
    """The places whose backward pass could not be swapped."""


class Subject(BaseModel):
    """What was audited."""

    model: str = "model"
    """A label fit for a table's row."""
    run: str | None = None
    """The run folder, relative to the audit folder."""
    model_hash: str | None = None
    """A hash of the model."""
    weights_hash: str | None = None
    """A hash of the run's weights file."""
    data: str | None = None
    """The data set's name."""
    data_hash: str | None = None
    """A hash of the audited samples and their labels."""
    split: str | None = None
    """The name of the data's split."""
    split_hash: str | None = None
    """A hash of that split."""
    shape: tuple[int, ...] = ()
    """The shape of one sample."""
    classes: list[str] = []
    """The classes' names, in the order of their labels."""
    events: bool = False
    """Whether the samples are event frames."""
    kind: Literal["image", "frames", "signal", "spikes", "features"] | None = None
    """What a sample is."""
    bits: int | None = None
    """The bits of an integer network's weights, or null for a float one."""
    scaled: bool = False
    """Whether the samples were bytes that were divided by 255."""
    input: InputSpec | None = None
    """What an input is, or null in a record that did not keep it."""
    settings: dict[str, str] = {}
    """Inference settings, and the flags that said how to call a user's model."""


class Ties(BaseModel):
    """The share of inputs on which several outputs are the largest. The lowest such class is predicted."""

    clean: float
    """Of the clean inputs."""
    attacked: float
    """Of the worst inputs that were found."""


class AuditRecord(BaseModel):
    """audit.json. For a list of ε, the top level describes the largest and `curve` holds them all."""

    format: int = FORMAT
    """The version of the record's layout."""
    samples: int
    """The number of audited samples."""
    threat: ThreatRecord
    """The norm and the budget."""
    randomized: bool
    """Whether the model's logits vary between calls."""
    trusted: bool
    """Whether every check passed or was resolved."""
    clean: Accuracy
    """The accuracy without an attack."""
    robust: Accuracy
    """The audited accuracy, on the worst input that any attack found for each sample."""
    literature: dict[str, float]
    """The accuracy under `fgsm` and `pgd7`. A randomized model also has `pgd20`, all scored as `redraw`."""
    attacks: list[AttackRecord]
    """Each attack, in the order in which they ran."""
    checks: list[Check]
    """The self-checks."""
    certified: Accuracy | None = None
    """The share of samples that are proved to withstand every attack, or null with the reason in `notes`."""
    activity: ActivityRecord | None = None
    """What the certificate of a spiking network says about its work."""
    complete: bool = True
    """False where `--minutes` ended the audit early."""
    per_class: list[ClassAccuracy] = []
    """The accuracies of each class that has audited samples."""
    ties: Ties | None = None
    """How often the prediction rests on a tie, or null in a record that did not count them."""
    curve: list[CurvePoint] = []
    """The results at each ε, if several were given."""
    unbounded: list[UnboundedRecord] = []
    """Attacks that ignore ε. They never enter `robust`."""
    protocols: Protocols | None = None
    """The ways to score a randomized model."""
    subject: Subject = Subject()
    """The model and the data."""
    spiking_layers: SpikingLayers = SpikingLayers()
    """The spiking layers that were found and reached."""
    gradient: str | None = None
    """The spike gradient that did best on this model."""
    notes: list[str] = []
    """Remarks that bear on the figures."""
    level: str | None = None
    """The audit's level, or null where only named attacks ran."""
    seed: int = 0
    """The seed of the subset, the attacks and the model's draws."""
    version: str = ""
    """The release of spikeproof that made the audit."""
    kernel: str = "none"
    """The code that ran the neurons. It is `reference` if any layer ran in plain PyTorch."""
    device: str = "cpu"
    """The device that it ran on."""
    precision: str = "float32"
    """The precision of its scores and proofs."""
    gradient_precision: str | None = None
    """The lowest precision that its own searches may take a gradient in."""
    products: str | None = None
    """What multiplied in the layers that have a [faster form](../methods/neurons.md#faster-products)."""
    batch_size: int | None = None
    """The most samples in one pass, or null in a record that did not keep it."""
    ranks: int = 1
    """The number of processes."""
    seconds: float = 0.0
    """How long the audit took, with the time before it was resumed."""
    fingerprint: str = ""
    """A hash of the model, the samples and every option that bears on the result."""
    sample_ids: list[int] = []
    """The samples' positions in the test set."""
    correct: list[float] = []
    """Each sample's part in `robust`: 1 or 0, or a randomized model's share of right answers."""
    breaking_eps: list[float | None] = []
    """For each sample, the smallest audited ε that broke it: 0 if it is wrong unattacked, and null if none did."""
    median_breaking_eps: float | None = None
    """The smallest audited ε that broke half of the samples, or null if none did."""


class Adversarial(NamedTuple):
    """adversarial.npz, one row per audited sample. A randomized model's prediction is its commonest."""

    x: np.ndarray
    """The worst input that was found, in float32, as the model takes it."""
    y: np.ndarray
    """The label."""
    index: np.ndarray  # type: ignore[assignment]  # Into the test set.
    """The sample's position in the test set."""
    x_clean: np.ndarray
    """The original input."""
    prediction: np.ndarray
    """The model's answer to `x`."""
    prediction_clean: np.ndarray
    """Its answer to `x_clean`."""
    certified: np.ndarray
    """Whether the sample is proved to withstand every attack."""


def is_audit(folder: Path) -> bool:
    return (folder / AUDIT).is_file()


def read_audit(folder: Path) -> AuditRecord:
    if not is_audit(folder):
        raise InputError(f"{folder} is not an audit folder: it has no {AUDIT}. `spikeproof audit` makes one.")
    return read_record(AuditRecord, folder / AUDIT)


def read_adversarial(folder: Path) -> Adversarial:
    path = folder / ADVERSARIAL
    try:
        with np.load(path, allow_pickle=False) as arrays:
            stored = {"certified": np.zeros(len(arrays["y"]), bool), **arrays}
        return Adversarial(*(stored[key] for key in Adversarial._fields))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path}: {error}. Run the audit again with --overwrite.") from None
