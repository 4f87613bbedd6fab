"""The public interface: the commands with their flags, the exit statuses, and the Python names."""

import inspect
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel

from docs.generate.markdown import codes, paragraphs, prose, source_link, summary, table
from spikeproof import nn
from spikeproof.cli import app, status

# The other members of these classes serve the kernels, and are no part of the interface.
OFFERED = {"LIF": ("drive", "emit", "jitter", "start", "leak_at", "threshold_at", "trace")}


def commands() -> str:
    """A flag that several commands share is described under the first, and those for a model at the end."""
    known = typer.main.get_command(app.app).commands
    for_models = [
        row for row in _rows(known["export"]) if all(row in _rows(known[c]) for c in ("train", "audit"))
    ]
    parts, described = [], []
    for name, command in known.items():
        arguments = [_argument(p) for p in command.params if p.param_type_name == "argument"]
        rows = _rows(command)
        if takes_models := all(row in rows for row in for_models):
            rows = [row for row in rows if row not in for_models]
        shared = [row[0] for row in rows if row in described]
        own = [row for row in rows if row[0] not in shared]
        shared += ["the [flags for your own model](#flags-for-your-own-model)"] * takes_models
        parts += [
            f"## {name}",
            f"`{' '.join(['spikeproof', name, *arguments])}`: {prose(command.help)}",
            table(["Argument", "Meaning"], _joined(own)) if own else None,
            f"Also {', '.join(shared)}." if shared else None,
        ]
        described += rows
    return paragraphs(*parts, "## Flags for your own model", table(["Flag", "Meaning"], for_models))


def _rows(command: Any) -> list[list[str]]:
    """Without `--json`, which every command has."""
    shown = [p for p in command.params if not p.hidden and "--json" not in p.opts]
    return [[_name(p), f"{prose(p.help)} {_default(p)}"] for p in shown]


def _joined(rows: list[list[str]]) -> list[list[str]]:
    """Neighbours with one meaning share a row."""
    return [[", ".join(row[0] for row in group), text] for text, group in groupby(rows, lambda row: row[1])]


def exit_statuses() -> str:
    return table(["Status", "Meaning"], status.EXIT_STATUSES.items())


def python_names(package: str) -> str:
    module, parts = import_module(package), []
    for name in module.__all__:
        if not inspect.ismodule(entry := getattr(module, name)):
            called = not (inspect.isclass(entry) and issubclass(entry, Exception | BaseModel))
            call = f"`{package}.{name}{_parameters(entry)}`" if called else None
            parts += [f"### {name}", call, prose(entry.__doc__)]
            parts.append(members(entry) if inspect.isclass(entry) else None)
    return paragraphs(*parts)


def layers() -> str:
    """The names of `spikeproof.nn`, each with the first paragraph of its docstring."""
    rows = []
    for name in nn.__all__:
        entry = getattr(nn, name)
        offered = _offered(entry) if inspect.isclass(entry) else {}
        methods = f" Methods: {codes(offered)}." if offered else ""
        rows.append([source_link(f"`{name}{_parameters(entry)}`", entry), summary(entry) + methods])
    return table(["Name", "What it is"], rows)


def members(owner: type) -> str | None:
    rows = [[f"`{name}{_parameters(method)}`", summary(method)] for name, method in _offered(owner).items()]
    return table(["Method", "Meaning"], rows) if rows else None


def _offered(owner: type) -> dict[str, Any]:
    """The public methods that the class itself documents."""
    offered = OFFERED.get(owner.__name__, [name for name in vars(owner) if not name.startswith("_")])
    return {
        name: member
        for name, member in vars(owner).items()
        if name in offered and inspect.isfunction(member) and member.__doc__
    }


def _argument(parameter: Any) -> str:
    name = parameter.name.upper() + ("..." if parameter.nargs < 0 else "")
    return name if parameter.required else f"[{name}]"


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{parameter.name.upper()}`"
    return codes([*parameter.opts, *parameter.secondary_opts])


def _default(parameter: Any) -> str:
    if parameter.required:
        return "Required." if parameter.param_type_name == "option" else ""
    given = parameter.default
    return (
        f"Default: `{given}`." if isinstance(given, str | int | float | Path) and given is not False else ""
    )


def _parameters(function: Any) -> str:
    """The signature without its annotations, which the docstring says in words."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(bare))
