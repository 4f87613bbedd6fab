"""`spikeproof export`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spikeproof.cli.options import Assignments, Code, Json
from spikeproof.cli.output import columns, emit

if TYPE_CHECKING:
    from spikeproof.graph.export import Export


def command(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Option(help="The file to write, ending in .nir.")],
    assignments: Assignments = None,
    data: Annotated[str | None, typer.Option(help="The test data to compare on. Default: the run's.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="How many test samples to compare on.")] = 128,
    code: Code = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a spiking run as a NIR file, with float weights or, with --set bits=8, integer ones."""
    from spikeproof.data.sampling import balanced_indices
    from spikeproof.graph.export import export_nir, require_free
    from spikeproof.records.text import parse_assignments
    from spikeproof.runs.obstacles import naming_keys
    from spikeproof.runs.own_code import UserCode
    from spikeproof.runs.run import Run

    require_free(out, overwrite)
    opened, settings = Run(run), parse_assignments(assignments or [])
    model, test = opened.load(code or (), **settings), opened.dataset(data, settings).test
    recipe, facts = opened.recipe_with(settings), opened.facts
    with naming_keys(recipe, facts.shape, len(facts.classes), UserCode.gather(code or ())):
        export = export_nir(model, test.take(balanced_indices(test.labels, samples, 0)), out, overwrite)
    emit(asdict(export), _summary(export), as_json)


def _summary(export: "Export") -> str:
    found, usage = export.comparison, export.usage
    weights = f"{export.bits}-bit" if export.bits else "float"
    lines = [
        f"{export.file}: {export.nodes} nodes with {weights} weights.",
        f"Read back on {found.samples} samples, it differs in {found.other_spikes:,} of {found.spikes:,} spikes "
        f"and in {found.other_predictions} predictions.",
    ]
    if found.other_spikes:
        lines.append("Folding batch norm changes float rounding. An export with --set bits=8 is exact.")
    scale = usage.get("input_scale", 1)
    shown = "the same image" if "steps" in usage else "one frame"
    lines.append(
        f"Run it with dt = {usage['dt']:g} and T = {usage.get('steps') or usage['frames']}, give it {shown} at "
        f"each step{f' as round({scale}·x)' * (scale > 1)}, and average its output over the steps."
    )
    lines.append(
        columns(
            [[name, objection or "Gives the same spikes."] for name, objection in export.libraries.items()]
        )
    )
    if all(export.libraries.values()):
        lines.append(
            "For a file that libraries run, train with --set neuron.reset=hard --set neuron.initial=0"
            + (", or use the recipe certified-portable." if "steps" in usage else ".")
        )
    return "\n".join(lines)
