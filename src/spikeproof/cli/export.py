"""`spikeproof export`."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spikeproof.cli.options import (
    Target,
    flag,
    with_flags,
)
from spikeproof.cli.output import columns, emit
from spikeproof.cli.own_model import TARGET_FLAGS

if TYPE_CHECKING:
    from spikeproof.graph.export import Export


@with_flags(
    flag("out", Path, "The file to write, ending in .nir or .c.", default=...),
    flag("data", str, "The test data to compare on. Default: the run's."),
    flag("samples", int, "How many test samples to compare on.", default=256, min=1),
    flag("accept_loss", bool, "Write the file even if rounding costs much accuracy."),
    flag("overwrite", bool, "Replace the file if it exists."),
    *TARGET_FLAGS,
)
def command(
    target: Target, out: Path, samples: int, accept_loss: bool, overwrite: bool, as_json: bool, **flags: Any
) -> None:
    """Write a spiking network as a NIR file or, with --set bits=8, also as a C file."""
    from spikeproof import usercode
    from spikeproof.data.sampling import balanced_indices
    from spikeproof.graph.export import Shipment, export, require_free
    from spikeproof.graph.nir.network import NirNetwork
    from spikeproof.nn.modes import evaluating
    from spikeproof.opening import open_driven
    from spikeproof.records.settings import merged
    from spikeproof.runs.run import run_of

    require_free(out, overwrite)
    settings, code = flags["settings"], flags["code"]
    with ExitStack() as stack:
        opened, driven = open_driven(target, **flags)
        run, test = opened.run, driven.dataset.test
        chosen = balanced_indices(test.labels, samples, 0)
        if not run:
            stack.enter_context(usercode.search_path(target))
        network, spec = driven.module(), driven.spec
        original = opened.unrounded or network
        if run:
            recipe, classes, split = run.recipe_with(settings), run.facts.classes, run.input.split
            if recipe.bits and not opened.unrounded:
                original = run.load(code, **merged(settings, {"bits": "none"}))
        else:
            # Where neither a run nor a file of ours says what it was trained on, data with a training split does.
            maker = run_of(original)
            stored = original.inputs if isinstance(original, NirNetwork) else maker.input if maker else None
            known = (stored and stored.split) or (spec.split if driven.dataset.train else None)
            classes, split = driven.dataset.classes, known
        # The file takes the standard order of axes, whatever its model took.
        inputs = spec.model_copy(update={"split": split, "taken": spec.axes})
        if run and not spec.binning:  # --data may hold ready frames.
            inputs = inputs.model_copy(update={"binning": run.input.binning})
        shipment = Shipment(network, original, opened.label, inputs, classes, same_proof=bool(run))
        stack.enter_context(evaluating(original))
        done = export(shipment, test.take(chosen), test.labels[chosen], out, overwrite, accept_loss)
    emit(asdict(done), _summary(done, bool(run)), as_json)


def _summary(done: "Export", of_run: bool) -> str:
    weights = f"{done.bits}-bit" if done.bits else "whole" if "input_scale" in done.usage else "float"
    lines = [f"{done.file}: {done.nodes} nodes with {weights} weights.", str(done.cost)]
    if not (found := done.comparison):
        return "\n".join([*lines, "It needs only a C99 compiler. Its first comment says how to call it."])
    usage = done.usage
    lines.append(f"Read back, it differs in {found.other_spikes:,} of {found.spikes:,} spikes.")
    if not done.keeps_proof:
        lines.append(
            "NIR cannot truncate a leak, so the file has whole weights and float membranes. Audit the file "
            "itself for its certificate, or export to .c for the integer network."
        )
    elif found.other_spikes:
        lines.append("Folding changes float rounding. An export with --set bits=8 is exact.")
    scale = usage.get("input_scale")
    levels = (
        ""
        if scale in (None, 1)
        else f" as round({'input_scale' if isinstance(scale, list) else f'{scale:g}'}·x)"
    )
    lines.append(
        f"Run it in the reading {usage['reading']} with dt = {usage['dt']:g} and T = "
        f"{usage.get('steps') or usage['frames']}, give it {'the same sample' if 'steps' in usage else 'one frame'} "
        f"at each step{levels}, and take its output's {usage['reduce']} over the steps."
    )
    lines.append(
        columns([[name, objection or "Gives the same spikes."] for name, objection in done.libraries.items()])
    )
    if of_run and all(done.libraries.values()):
        lines.append(
            "Libraries run neurons that start at zero and reset to it. Train with --set neuron.reset=hard "
            "--set neuron.initial=0"
            + (", or use the recipe certified-portable." if "steps" in usage else ".")
        )
    return "\n".join(lines)
