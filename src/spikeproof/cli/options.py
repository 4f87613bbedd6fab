"""Declaring a command's flags, and those that several commands share."""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def flag(
    name: str, kind: Any, help: str, spelling: str = "", default: Any = None, **option: Any
) -> Parameter:
    """`name` is the keyword that takes its value, and `option` goes to typer. A default of `...` requires it."""
    spelt = typer.Option(spelling or f"--{name.replace('_', '-')}", help=help, **option)
    default = False if kind is bool else default
    annotation: Any = Annotated[kind | None if default is None else kind, spelt]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(*flags: Parameter) -> Callable[[Command], Command]:
    """Offer these flags after a command's arguments. It takes those that it only hands on as `**flags`."""

    def offer(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            command(
                **values | {name: read(values[name] or []) for name, read in _LISTS.items() if name in values}
            )

        offered = {each.name: each for each in (*flags, JSON)}
        own = signature(command).parameters.values()
        both = [*(p for p in own if p.name not in offered and p.kind != p.VAR_KEYWORD), *offered.values()]
        run.__signature__ = Signature(both)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in both}
        return run

    return offer


def _settings(assignments: list[str]) -> dict[str, Any]:
    from spikeproof.records.text import parse_assignments

    return parse_assignments(assignments)


def _keywords(assignments: list[str]) -> dict[str, Any]:
    """A value is Python's where it is a literal, as `False`, `None` and `(3, 3)` are, and else read as for --set."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        ((key, value),) = _settings([assignment]).items()
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(assignment.partition("=")[2].strip())
        values[key] = value
    return values


# How a command gets the flags that may be repeated.
_LISTS: dict[str, Callable[[list[str]], Any]] = {
    "settings": _settings,
    "arguments": _keywords,
    "code": tuple,
    "conditions": list,
}

Target = Annotated[
    str, typer.Argument(help="A run folder, a .nir file, file.py:factory or package.module:factory.")
]

JSON = flag("as_json", bool, "Print one JSON object on standard output.", "--json")
DEVICE = flag("device", str, "cpu, cuda, cuda:N or mps. Default: the best one present.")
SEED = flag("seed", int, "Seed of every random choice.", default=0, min=0, max=2**63 - 1)
OVERWRITE = flag("overwrite", bool, "Replace the result that spikeproof left in the output folder.")
CODE = flag("code", list[str], "Your own file.py:name that the run was trained with. Repeat for several.")
SETTINGS = flag(
    "settings", list[str], "Set a recipe key, such as stod.patch=4.", "--set", metavar="KEY=VALUE"
)
TEST_DATA = flag("data", str, "A data set's name or path. Default: the run's.")
SPLIT = flag("split", str, "test, or validation: what the run's training held out.", default="test")
SAMPLES = flag("samples", int, "Size of the class-balanced test subset.", default=1000, min=1)
REQUIREMENTS = (
    flag("require", float, "Exit with 1 unless the audit is trusted and its interval lies at or above this."),
    flag(
        "require_certified",
        float,
        "Exit with 1 unless the certified accuracy's interval lies at or above this.",
    ),
)
