"""The parts of a diagnosis about derivatives. Equation numbers are the STOD paper's."""

import numpy as np

from spikeproof.records.diagnosis import Collinearity, Curvature, DiagnosisSubject, StepViews
from spikeproof.reporting.document.blocks import Block, Gallery, Picture, Plots
from spikeproof.reporting.document.pictures import input_frames, shown_steps, signed_frames
from spikeproof.reporting.document.plots import Series, cosine_plot, line_plot
from spikeproof.reporting.document.tables import Cell, Table


def collinearity_blocks(collinearity: Collinearity | None) -> list[Block]:
    if collinearity is None:
        return []
    splits = {"By logits": collinearity.by_logits, "By spikes": collinearity.by_spikes}
    names = list(collinearity.by_logits.layers)
    numbers = range(1, len(names) + 1)
    series = []
    for title, split in splits.items():
        known = {n: gtc for n, gtc in zip(numbers, split.layers.values(), strict=True) if gtc is not None}
        series.append(Series(title, list(known), list(known.values())))
    lowest = min([0.0, *(value for line in series for value in line.y)])
    plots = [
        cosine_plot(f"{title}: GTC {split.gtc:.2f}", split.cosines, "Time step")
        for title, split in splits.items()
    ]
    plots.append(line_plot("GTC per layer", series, "Layer, as numbered below", "GTC", y_range=(lowest, 1)))
    rows: list[list[Cell]] = [
        [f"{number}. {name}", *(split.layers[name] for split in splits.values())]
        for number, name in zip(numbers, names, strict=True)
    ]
    notes = [
        f"In eval mode and batches of {collinearity.batch_size}. Training logs GTC in train mode, where batch "
        "norm uses each batch's own statistics, and that figure may be far lower. "
        "A dash means that the layer has no gradient."
    ]
    return [
        "The weights' gradient is a sum of one component per time step, and GTC is the mean cosine between "
        "them (Eq. 3 and 4 of the STOD paper). “By logits” gives step t what comes from its logits (Eq. 15); "
        "“by spikes” gives it what comes from each layer's own spikes at that step (Eq. 10).",
        Plots(plots),
        Table(["Layer", *splits], [*rows, ["All weights", *(s.gtc for s in splits.values())]], notes=notes),
    ]


def step_blocks(views: StepViews, subject: DiagnosisSubject) -> list[Block]:
    steps, cards = views.gradients.shape[1], []
    for x, y, inputs, gradients in zip(*views, strict=True):
        pictures = [Picture("Original", input_frames(x, events=subject.events))]
        if len(inputs):
            pictures.append(Picture("Into the first layer", _first_layer_frames(inputs, subject.events)))
        # With event frames each component spans all frames. It is shown in the frame of its own step.
        own = (
            gradients[np.arange(steps), np.arange(steps)] if subject.events and len(x) == steps else gradients
        )
        peak = float(np.quantile(np.abs(own), 0.995))
        pictures.append(Picture("Gradient", signed_frames(own, peak)))
        cards.append((f"Class: {subject.classes[y]}", pictures))
    shown = ", ".join(str(step + 1) for step in shown_steps(steps))
    caption = (
        f"As in Figure 4 of the STOD paper, for steps {shown} from left to right. The gradient is the part of "
        "the loss's gradient in the input that comes from that step's logits, on one scale for all steps: "
        if steps > 1
        else "This model has a single step. The gradient is the loss's in the input: "
    )
    caption += "red is positive, blue negative."
    if subject.events:
        caption += (
            " The original has ON events red and OFF blue. Each gradient is shown in its own step's frame."
        )
    return [Gallery(cards, caption)]


def curvature_blocks(curvature: Curvature | None) -> list[Block]:
    if curvature is None:
        return []
    samples, batch = curvature.samples, curvature.batch
    weights: list[list[Cell]] = [
        [f"Sample {s.index}", s.loss, s.weights.hessian, s.weights.gauss_newton, s.eq24, s.eq5]
        for s in samples
    ]
    mean_loss = sum(s.loss for s in samples) / len(samples)
    weights.append(["All, as one batch", mean_loss, batch.hessian, batch.gauss_newton, None, None])
    inputs = [
        (
            f"Sample {s.index}",
            s.input.hessian,
            s.input.gauss_newton,
            s.eq44,
            s.jacobian_ratio,
            s.mu_eff,
            s.eta,
        )
        for s in samples
    ]
    held = sum(s.eq5 >= s.weights.gauss_newton for s in samples)
    weight_notes = [
        "Eq. 24 is a true bound on the Gauss–Newton eigenvalue"
        + (
            "."
            if curvature.eq24_exact
            else ", here estimated from random probes because there are many classes."
        )
        + f" Eq. 5 approximates it with GTC, and lies above that eigenvalue for {held} of {len(samples)} samples."
    ]
    input_notes = [
        "Eq. 44 bounds the input's Hessian by β·B·K²/μ times the weights' Gauss–Newton eigenvalue, plus η. It is "
        "given at its tightest: β = 1, B = 1, and K (the ratio of the Jacobians' norms), μ (the least curvature "
        "of the softmax) and η (the norm of the Hessian's rest) as measured at that sample."
    ]
    return [
        "The largest eigenvalues of the cross-entropy's Hessian and of its Gauss–Newton part, beside the STOD "
        "paper's bounds. A spike's derivatives are those of its training surrogate."
        + (
            ""
            if curvature.converged
            else " Some iterations did not converge, so their figures may be too low."
        ),
        Table(
            ["", "Loss", "Hessian", "Gauss–Newton", "Eq. 24", "Eq. 5"],
            weights,
            "In the weights",
            weight_notes,
        ),
        Table(["", "Hessian", "Gauss–Newton", "Eq. 44", "K", "μ", "η"], inputs, "In the input", input_notes),
    ]


def _first_layer_frames(inputs: np.ndarray, events: bool) -> list[str]:
    """Normalized and transformed values have no fixed range, so they are stretched to the picture's."""
    if events:
        return signed_frames(inputs, float(np.quantile(np.abs(inputs), 0.99)))
    low, high = np.quantile(inputs, [0.005, 0.995])
    return input_frames((inputs - low) / (high - low or 1.0))
