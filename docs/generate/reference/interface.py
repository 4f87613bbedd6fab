"""The public interface: the commands with their flags, the exit statuses, and the Python names."""

import inspect
from importlib import import_module
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel

from docs.generate.markdown import codes, paragraphs, prose, summary, table
from docs.generate.pages import ROOT
from spikeproof.cli import app, status

# The other members of these classes serve the kernels, and are no part of the interface.
OFFERED = {"LIF": ("drive", "emit", "jitter", "start", "leak_at", "threshold_at", "trace")}


def commands() -> str:
    parts = []
    for name, command in typer.main.get_command(app.app).commands.items():
        arguments = [_argument(p) for p in command.params if p.param_type_name == "argument"]
        usage = " ".join(["spikeproof", name, *arguments, "[FLAGS]"])
        rows = [[_name(p), _default(p), prose(p.help)] for p in command.params if not p.hidden]
        parts += [f"## {name}", f"`{usage}`", prose(command.help), table(["", "Default", "Meaning"], rows)]
    return paragraphs(*parts)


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


def members(owner: type) -> str | None:
    """The public methods and properties that the class itself documents."""
    offered = OFFERED.get(owner.__name__, [name for name in vars(owner) if not name.startswith("_")])
    rows = [
        [f"`{name}{_parameters(member) if inspect.isfunction(member) else ''}`", summary(member)]
        for name, member in vars(owner).items()
        if name in offered and (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__
    ]
    return table(["Member", "Meaning"], rows) if rows else None


def example(path: str) -> str:
    return f"```python\n{(ROOT / path).read_text(encoding='utf-8')}```"


def _argument(parameter: Any) -> str:
    name = parameter.name.upper() + ("..." if parameter.nargs < 0 else "")
    return name if parameter.required else f"[{name}]"


def _name(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{parameter.name.upper()}`"
    return codes([*parameter.opts, *parameter.secondary_opts])


def _default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    given = parameter.default
    return f"`{given}`" if isinstance(given, str | int | float | Path) and given is not False else ""


def _parameters(function: Any) -> str:
    """The signature without its annotations, which the docstring says in words."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(bare))
