"""Adversarial examples beside their originals, each drawn as the kind of input that it is."""

from typing import NamedTuple

import numpy as np

from spikeproof.records.audit import ADVERSARIAL, Adversarial, AuditRecord
from spikeproof.reporting.audits.classes import class_name
from spikeproof.reporting.audits.entries import Entry
from spikeproof.reporting.document.blocks import Block, Gallery, Picture, Plot, Plots
from spikeproof.reporting.document.pictures import MOST_FRAMES, input_frames, signed_frames
from spikeproof.reporting.document.plots import BLUE, GREY, ORANGE, Series, line_plot, raster_plot

SHOWN = {"image": 6, "frames": 2, "signal": 3, "spikes": 2, "features": 2}
MOST_CHANNELS = 2
STRETCHED = "The change is stretched to full contrast: red was raised, blue lowered."


class Example(NamedTuple):
    """`inputs`, `answers` and `right` each hold the original's and then the adversarial input's."""

    title: str
    inputs: tuple[np.ndarray, np.ndarray]
    answers: list[str]
    right: list[bool]

    @property
    def change(self) -> np.ndarray:
        return self.inputs[1] - self.inputs[0]

    @property
    def story(self) -> str:
        before, after = (
            f"{answer} ({'right' if right else 'wrong'})"
            for answer, right in zip(self.answers, self.right, strict=True)
        )
        return f"{self.title}. The answer is {before} to the original, and {after} after the attack."


def example_blocks(entry: Entry) -> list[Block]:
    audit, subject = entry.audit, entry.audit.subject
    kind = subject.kind or ("frames" if subject.events or len(subject.shape) == 4 else "image")
    if (arrays := entry.adversarial()) is None:
        return [f"No examples are shown, because {ADVERSARIAL} is missing or cannot be read."]
    examples = _examples(audit, arrays, SHOWN[kind])
    answer = "commonest answer" if audit.randomized else "answer"
    caption = f"Each input is shown with the model's {answer}. Samples that the audit broke come first."
    if kind in ("image", "frames"):
        if kind == "frames":
            caption += (
                f" Time runs left to right, in at most {MOST_FRAMES} frames; ON events are red and OFF blue."
            )
        cards = [(each.title, _pictures(each, kind == "frames", audit.threat.norm)) for each in examples]
        return [Gallery(cards, f"{caption} {STRETCHED}")]
    blocks: list[Block] = [caption]
    for each in examples:
        as_traces = kind == "signal" or each.change.ndim < 2
        blocks += [each.story, Plots(_traces(each, kind) if as_traces else _rasters(each, audit.threat.norm))]
    return blocks


def choose_rows(y: np.ndarray, before: np.ndarray, after: np.ndarray, count: int) -> list[int]:
    """Broken samples first, then those that held; within each kind, one of every class before a second."""
    kind = np.where(before != y, 2, np.where(after == y, 1, 0))
    repeat = np.ones(len(y), bool)
    repeat[np.unique(3 * y + kind, return_index=True)[1]] = False
    return np.lexsort((repeat, kind))[:count].tolist()


def _examples(audit: AuditRecord, arrays: Adversarial, count: int) -> list[Example]:
    y, index, before, after = arrays.y, arrays.index, arrays.prediction_clean, arrays.prediction
    rows = choose_rows(y, before, after, count)
    clean, worst = arrays.x_clean[rows], arrays.x[rows]
    if spec := audit.subject.input:
        clean, worst = spec.from_taken(clean), spec.from_taken(worst)
    return [
        Example(
            f"Sample {index[row]}: {class_name(audit, int(y[row]))}",
            (original, adversarial),
            [class_name(audit, int(answers[row])) for answers in (before, after)],
            [answers[row] == y[row] for answers in (before, after)],
        )
        for row, original, adversarial in zip(rows, clean, worst, strict=True)
    ]


def _pictures(example: Example, events: bool, norm: str) -> list[Picture]:
    original, low = example.inputs[0], 0.0
    if events:
        # A few hot pixels would otherwise wash out every other event.
        peak = float(np.quantile(original[original > 0], 0.9)) if (original > 0).any() else 1.0
    else:
        # Images need not lie in [0, 1] where the user gave their range.
        low = min(0.0, float(original.min()))
        peak = max(1.0, float(original.max())) - low
    sides = zip(("Original", "Adversarial"), example.inputs, example.answers, example.right, strict=True)
    return [
        *(
            Picture(
                label, input_frames(x - low, events=events, peak=peak), answer, "good" if right else "bad"
            )
            for label, x, answer, right in sides
        ),
        Picture("Change", signed_frames(example.change), _size(example.change, norm)),
    ]


def _traces(example: Example, kind: str) -> list[Plot]:
    """The channels of a signal [C, L] that changed most."""
    original, adversarial = (x.reshape(-1, x.shape[-1]) for x in example.inputs)
    change, times = adversarial - original, range(original.shape[1])
    chosen = np.argsort(-np.abs(change).sum(1), kind="stable")[:MOST_CHANNELS]
    return [
        line_plot(
            f"Channel {channel + 1} of {len(original)}" if len(original) > 1 else "Input",
            [
                Series("Change", times, change[channel].tolist(), color=GREY),
                Series("Adversarial", times, adversarial[channel].tolist(), color=ORANGE),
                Series("Original", times, original[channel].tolist(), color=BLUE),
            ],
            "Time" if kind == "signal" else "Feature",
            "Value",
            f"Changed by up to {np.abs(change[channel]).max():.3g}.",
            thin=True,
        )
        for channel in sorted(chosen)
    ]


def _rasters(example: Example, norm: str) -> list[Plot]:
    """A spike train or a sequence of features, [T, F]."""
    original, adversarial = (x.reshape(len(x), -1) for x in example.inputs)
    peak, signed = float(np.abs(original).max()), bool((original < 0).any())
    change = adversarial - original
    caption = f"{_size(change, norm).capitalize()}. {STRETCHED}"
    return [
        raster_plot("Original", original, peak, signed),
        raster_plot("Adversarial", adversarial, peak, signed),
        raster_plot("Change", change, float(np.abs(change).max()), True, caption),
    ]


def _size(change: np.ndarray, norm: str) -> str:
    if norm == "shift":
        # An event that takes the place of another leaves no trace in the counts.
        return f"at least {round(float(np.abs(change).sum()) / 2):,} events moved"
    return f"{np.count_nonzero(change):,} entries" if norm == "l0" else f"up to {np.abs(change).max():.3g}"
