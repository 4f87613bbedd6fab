import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from spikeproof.cli.options import (
    DEVICE,
    OVERWRITE,
    SETTINGS,
    flag,
    with_flags,
)
from spikeproof.cli.output import emit
from spikeproof.cli.own_model import MODEL_FLAGS
from spikeproof.usercode import is_reference


@with_flags(
    flag("out", Path, "The run folder.", default=...),
    flag("data", str, "A data set's name or path. Default: fashion-mini."),
    flag("model", str, "A name or file.py:factory. Default: spiking-convnet."),
    flag("defense", str, "Names or file.py:Class, such as stod,at."),
    flag("eps", str, "The budget to train against. Only pixels have a default."),
    flag("norm", str, "linf (the default) or l2; for events also l0 or shift."),
    flag("epochs", int, "Default: 10."),
    flag("seed", int, "Default: 0."),
    SETTINGS,
    flag("init", str, "A run, a file of weights or a recipe to start from."),
    DEVICE,
    OVERWRITE,
    *MODEL_FLAGS,
)
def command(
    recipe: Annotated[str | None, typer.Argument(help="A TOML file, or a built-in recipe's name.")] = None,
    *,
    out: Path,
    settings: dict[str, Any],
    device: str | None,
    overwrite: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from spikeproof.training.api import train_into

    given = {
        key: value for key, value in flags.items() if value not in (None, False, {}) or type(value) is int
    }
    run = train_into(out, recipe, settings | given, device, overwrite)
    last = run.metrics[-1]
    record = {**run.facts.model_dump(), "run": str(out), **last.model_dump(exclude_none=True)}
    own_code = [name for name in (run.recipe.model, *run.recipe.defense) if is_reference(name)]
    audit = shlex.join(["spikeproof", "audit", str(out), *(f"--code={name}" for name in own_code)])
    emit(record, f"{out}: validation accuracy {last.accuracy:.1%}. Next: {audit}", as_json)
