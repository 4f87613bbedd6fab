"""The flags that say how a user's own model is built and driven. Every command that takes one shares them."""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(name: str, kind: Any, help: str, *spellings: str) -> inspect.Parameter:
    option = typer.Option(*spellings, help=help, rich_help_panel="Your own model")
    annotation, default = (
        Annotated[kind if kind is bool else kind | None, option],
        False if kind is bool else None,
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


FLAGS = [
    _flag("weights", Path, "Its checkpoint."),
    _flag("weights_key", str, "Which set of weights in the checkpoint, as in model_ema."),
    _flag("arguments", list[str], "KEY=VALUE for the factory. Repeat for several.", "--arg"),
    _flag(
        "range", str, "LOW,HIGH: the values that an input may hold, if it is no image. By channel: -1,1:0,5."
    ),
    _flag("axes", str, "A sample's axes, as in HWC, CHWT or FT. HWC:CHW gives the data's, then the model's."),
    _flag("classes", str, "The number of the model's classes or their names, if the data lacks some."),
    _flag("loop", str, "Who runs the time loop: model, or audit (one call per step)."),
    _flag(
        "layout",
        str,
        "It takes a sequence: TN for (T, N, ...), NT for (N, T, ...), or folded as 'T*N' or 'N*T'.",
    ),
    _flag("steps", int, "Time steps per image, with --loop audit, --layout or a NIR file."),
    _flag("encoder", str, "Turn the input into spikes over --steps: poisson or latency."),
    _flag("input_shape", str, "Reshape each sample or step, as in 784 or 28,28."),
    _flag("output", str, "Position or key of the logits among its outputs."),
    _flag(
        "reduce",
        str,
        "How steps become logits: mean (the default), sum, last, max, or first for the output that fires first.",
    ),
    _flag("population", bool, "Each class has a group of neighbouring outputs.", "--population"),
    _flag("mean", str, "Subtracted from the input, per channel: 0.485,0.456,0.406."),
    _flag("std", str, "The input is divided by it, per channel: 0.229,0.224,0.225."),
    _flag("spike", list[str], "A step function, class or submodule that was missed."),
]


def _keywords(assignments: list[str]) -> dict[str, Any]:
    """A value is Python's where it is a literal, as `False`, `None` and `(3, 3)` are, and else read as for --set."""
    from spikeproof.records.text import parse_assignments

    values: dict[str, Any] = {}
    for assignment in assignments:
        ((key, value),) = parse_assignments([assignment]).items()
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(assignment.partition("=")[2].strip())
        values[key] = value
    return values


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the flags on a command, which gets their values through its `**flags`."""

    @wraps(command)
    def with_flags(*, arguments: list[str] | None, **values: Any) -> None:
        command(arguments=_keywords(arguments or []), **values)

    *own, _ = inspect.signature(command).parameters.values()
    with_flags.__signature__ = inspect.Signature([*own, *FLAGS])  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *FLAGS)}
    return with_flags
