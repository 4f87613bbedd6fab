"""The command line. Each command imports its work when it runs, so `--help` is quick."""

import io
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from spikeproof import progress
from spikeproof.cli.output import plain_warnings
from spikeproof.cli.process import tune_allocator, wait_passively
from spikeproof.cli.status import with_exit_status

COMMANDS = (
    "demo",
    "train",
    "audit",
    "stress",
    "harden",
    "diagnose",
    "predict",
    "export",
    "report",
    "study",
    "data",
    "list",
)

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for name in COMMANDS:
    app.command(name)(with_exit_status(import_module(f"spikeproof.cli.{name}").command))


def _print_version(asked: bool) -> None:
    if asked:
        print(version("spikeproof"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train classifiers against adversarial inputs, and audit how much of the robustness is real."""


def main(arguments: list[str] | None = None) -> None:
    tune_allocator()
    wait_passively()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows may not be able to carry ε.
        sys.stdout.reconfigure(errors="backslashreplace")
    with progress.shown(), plain_warnings():
        app(arguments, prog_name="spikeproof")
