import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof.cli.options import Assignments, Device, Json, Overwrite
from spikeproof.cli.output import emit
from spikeproof.cli.own_model import with_model_flags
from spikeproof.usercode import is_reference


@with_model_flags
def command(
    out: Annotated[Path, typer.Option(help="The run folder.")],
    recipe: Annotated[str | None, typer.Argument(help="A TOML file, or a built-in recipe's name.")] = None,
    data: Annotated[
        str | None, typer.Option(help="A data set's name or path. Default: fashion-mini.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A name or file.py:factory. Default: spiking-convnet.")
    ] = None,
    defense: Annotated[str | None, typer.Option(help="Names or file.py:Class, such as stod,at.")] = None,
    eps: Annotated[
        str | None, typer.Option(help="The budget to train against. Only pixels have a default.")
    ] = None,
    norm: Annotated[
        str | None, typer.Option(help="linf (the default) or l2; for events also l0 or shift.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="Default: 10.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    assignments: Assignments = None,
    init: Annotated[
        str | None, typer.Option(help="A run, a file of weights or a recipe to start from.")
    ] = None,
    device: Device = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from spikeproof.records.text import parse_assignments
    from spikeproof.training.api import train_into

    flags = {key: value for key, value in flags.items() if value not in (False, {}) or type(value) is int}
    flags |= {"data": data, "model": model, "defense": defense, "epochs": epochs, "seed": seed, "init": init}
    flags |= {"eps": eps, "norm": norm}
    settings = parse_assignments(assignments or []) | {k: v for k, v in flags.items() if v is not None}
    run = train_into(out, recipe, settings, device, overwrite)
    last = run.metrics[-1]
    record = {**run.facts.model_dump(), "run": str(out), **last.model_dump(exclude_none=True)}
    own_code = [name for name in (run.recipe.model, *run.recipe.defense) if is_reference(name)]
    audit = shlex.join(["spikeproof", "audit", str(out), *(f"--code={name}" for name in own_code)])
    emit(record, f"{out}: validation accuracy {last.accuracy:.1%}. Next: {audit}", as_json)
