"""How a command ends: its exit status, and the message for each kind of failure."""

import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from spikeproof.cli.output import only_results
from spikeproof.errors import InputError, is_disk_full, is_out_of_memory
from spikeproof.progress import printable

FELL_SHORT, REFUSED, UNFORESEEN = 1, 2, 3
EXIT_STATUSES = {
    0: "The command did its work, and every requirement is met.",
    FELL_SHORT: "The command ran, and a requirement is not met or a cell of the study failed.",
    REFUSED: "The input was refused, or the disk or the memory ran out. The message says what to do.",
    UNFORESEEN: "An error that spikeproof did not foresee, in its own code or in yours. A traceback is printed.",
    130: "The command was interrupted. The same command resumes.",
}


def with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """`command`, with every failure turned into a message and its own status.

    Python and typer would both exit with 1, as a failed `--require` does, and a user's model that calls
    `sys.exit()` would pass for a success.
    """

    @wraps(command)
    def run(**options: Any) -> None:
        try:
            with only_results():
                command(**options)
        except typer.Exit:
            raise
        except KeyboardInterrupt:
            raise typer.Exit(130) from None
        except (Exception, SystemExit) as error:
            status, message = _diagnosed(error)
            print(printable(message), file=sys.stderr)
            raise typer.Exit(status) from None

    return run


def _diagnosed(error: BaseException) -> tuple[int, str]:
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    if is_disk_full(error):
        return REFUSED, f"error: The disk is full ({detail}). Make room, and give the same command again."
    if is_out_of_memory(error):
        return REFUSED, (
            f"error: The machine ran out of memory ({detail}). "
            "Use smaller batches, fewer samples or a smaller model."
        )
    if isinstance(error, InputError | OSError):
        return REFUSED, f"error: {error}"
    return UNFORESEEN, (
        f"{''.join(traceback.format_exception(error))}\nerror: spikeproof did not foresee this "
        f"{type(error).__name__}. If the lines above do not end in your own code, please report them."
    )
