"""The parts of a diagnosis about what the network does and costs: firing, operations and STOD's kernels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from spikeproof.records.diagnosis import Diagnosis, Firing, Kernels, Operations
from spikeproof.reporting.document.blocks import Block, Facts, Plot, Plots
from spikeproof.reporting.document.plots import Series, cosine_plot, line_plot
from spikeproof.reporting.document.tables import Cell, Percent, Table, cell_text, percent

MOST_LINES = 6


def firing_blocks(layers: Sequence[Firing]) -> list[Block]:
    if not layers:
        return []
    spiking = any(layer.spiking for layer in layers)
    columns = ["Layer", "Neurons", "Firing, %" if spiking else "Positive, %", "Dead, %", "Saturated, %"]
    rows = [
        (f.layer, f.neurons, *map(Percent, (f.rate, f.dead, f.saturated)), percent(f.near_threshold))
        for f in layers
    ]
    note = (
        "A neuron is one channel at one position. It is dead if it never fired on these samples, and saturated if "
        "it always did, so more samples leave fewer of both. "
    )
    if any(layer.distances for layer in layers):
        note += "Near means within half a threshold of it."
    else:
        note += (
            "Several spikes in one step count as one." if spiking else "A ReLU fires where it is positive."
        )
    table = Table([*columns, "Near threshold, %"], rows, notes=[note]).without_empty_columns()
    return [Plots(_firing_plots(layers)), table] if spiking else [table]


def operation_blocks(operations: Operations) -> list[Block]:
    rows: list[list[Cell]] = [
        [
            o.layer,
            o.inputs,
            round(o.acs),
            round(o.macs),
            None if o.unpooled_acs is None else round(o.unpooled_acs),
        ]
        for o in operations.layers
    ]
    rows.append(["Total", "", round(operations.acs), round(operations.macs), None])
    notes = [
        f"An AC costs {operations.ac_picojoules:g} pJ and a MAC {operations.mac_picojoules:g} pJ: {operations.source}. "
        "Only convolutions and matrix products are counted, not memory traffic, normalization, pooling or the "
        "neurons' updates. A layer that the model runs once for all steps is counted once."
    ]
    summary = (
        f"One sample costs an estimated {_microjoules(operations.picojoules)}. A layer that gets only 0 and ±1 "
        "accumulates once per spike and weight (AC); any other multiplies and accumulates (MAC)."
    )
    if any(layer.unpooled_acs is not None for layer in operations.layers):
        summary += (
            " Pooling, residual sums and event counts merge spikes into values that are not binary. Hardware "
            f"that sent those spikes on one by one would spend {_microjoules(operations.unpooled_picojoules)}."
        )
    columns = ["Layer", "Input", "AC", "MAC", "AC if sent one by one"]
    return [summary, Table(columns, rows, "Per sample, over all steps", notes).without_empty_columns()]


def energy_text(operations: Operations) -> str:
    strict, unpooled = _microjoules(operations.picojoules), _microjoules(operations.unpooled_picojoules)
    return strict if strict == unpooled else f"{strict} ({unpooled} spike by spike)"


def kernel_blocks(diagnosis: Diagnosis) -> list[Block]:
    blocks: list[Block] = []
    for kernels in diagnosis.kernels:
        caption = "1 means equal kernels, and 0 mutually orthogonal ones."
        plot = cosine_plot("Cosines between the kernels", kernels.cosines, "Time step", caption)
        intro = "Each time step has a kernel of its own. The time is a quick measure, which a busy machine spoils."
        blocks += [Plots([plot]), intro, _kernel_facts(kernels, diagnosis)]
    return blocks


def _kernel_facts(kernels: Kernels, diagnosis: Diagnosis) -> Facts:
    others = diagnosis.parameters - kernels.parameters
    macs = sum(layer.macs for layer in diagnosis.operations.layers if layer.layer == kernels.layer)
    time = "none: inference leaves the kernels out"
    if kernels.seconds_with and kernels.seconds_without:
        time = (
            f"{kernels.seconds_with / kernels.seconds_without - 1:+.0%}: {1e3 * kernels.seconds_with:.1f} against "
            f"{1e3 * kernels.seconds_without:.1f} ms for {kernels.batch_size} samples"
        )
    return Facts(
        [
            ("Patch", f"{kernels.patch}×{kernels.patch}"),
            ("Orthogonality error, max |OᵀO − I|", f"{kernels.orthogonality_error:.1e}"),
            (
                "Added parameters (Eq. 47)",
                f"{kernels.parameters:,} ({kernels.parameters / max(others, 1):+.1%})",
            ),
            ("The kernels' own MACs per sample", f"{macs:,.0f}"),
            ("Added inference time", time),
        ]
    )


def _firing_plots(layers: Sequence[Firing]) -> list[Plot]:
    places = np.linspace(0, len(layers) - 1, min(len(layers), MOST_LINES)).round().astype(int)
    shown = [layers[place] for place in places]
    some = f" {len(shown)} of the {len(layers)} layers are drawn." if len(shown) < len(layers) else ""
    rates = [Series(f.layer, range(1, len(f.rates) + 1), [100 * rate for rate in f.rates]) for f in shown]
    membranes = [
        Series(f.layer, [sum(pair) / 2 for pair in pairwise(h.edges)], [100 * share for share in h.shares])
        for f in shown
        if (h := f.distances)
    ]
    return [
        line_plot("Firing rate per step", rates, "Time step", "Firing, %", some, y_range=(0, None)),
        line_plot(
            "Membranes around the threshold",
            membranes,
            "(membrane − threshold) / threshold",
            "Share, %",
            f"Before the reset. The two ends also hold what lies beyond them.{some}",
            y_range=(0, None),
            marks=[("threshold", 0)],
        ),
    ][: 1 + bool(membranes)]


def _microjoules(picojoules: float) -> str:
    return f"{cell_text(picojoules / 1e6)} µJ"
