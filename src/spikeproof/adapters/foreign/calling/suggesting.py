"""Naming the flags with which a model takes the input that it failed on. None of them is ever applied."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from spikeproof.adapters.foreign.calling.axes import MORE
from spikeproof.adapters.foreign.calling.driver import Driver
from spikeproof.adapters.foreign.calling.fitting import Trial, with_readout
from spikeproof.adapters.foreign.calling.inputs import FRAME_AXES, may_be_sequence
from spikeproof.errors import InputError
from spikeproof.records.flags import Driving

NO_WAY = {"loop": None, "layout": None, "steps": None, "input_shape": None}
WAYS: list[dict[str, Any]] = [
    {"loop": "audit"},
    *({"layout": layout} for layout in ("TN", "NT", "T*N", "N*T")),
]
STEP_ATTRIBUTES = (
    "T",
    "num_steps",
    "n_steps",
    "steps",
    "time_steps",
    "timesteps",
    "time_window",
    "seq_length",
)
SOME_STEPS = 4


def advice(trial: Trial, options: Driving, accepts: Callable[[Driver], object]) -> str:
    """`accepts` raises an InputError if a driver runs the model's neurons through time in the wrong way."""
    working = []
    for family in _families(trial, options):
        for way in family:
            with suppress(InputError):
                tried = options.model_copy(update=NO_WAY | way)
                driver = with_readout(trial, Driver(trial.model, tried, trial.taken))
                if not trial.mixes_samples(driver, MORE):
                    accepts(driver)
                    working.append(way)
        if working:
            break
    if not working:
        return (
            "No other way of calling it that the audit tried works either (--layout TN, NT, T*N or N*T, "
            "--loop audit, --input-shape). Check that the data is what it was built for, name axes in another order "
            "with --axes and, if it does not "
            "take batches of any size, give its size with --batch-size."
        )
    listed = "; or with ".join(map(_flags, working))
    steps = " The number of steps is a guess." if any("steps" in way for way in working) else ""
    return f"It runs with {listed}. Give the flags that match how it was trained.{steps}"


def _families(trial: Trial, options: Driving) -> Iterator[list[dict[str, Any]]]:
    """Groups of ways to call a model, from those that change its input least."""
    x = trial.x
    timed = "T" in trial.taken if trial.taken else x.ndim == FRAME_AXES or may_be_sequence(x)
    stated = [getattr(part, name, None) for part in trial.model.modules() for name in STEP_ATTRIBUTES]
    steps = options.steps or next((n for n in stated if type(n) is int and 0 < n <= 4096), SOME_STEPS)
    repeating = [way | {"steps": steps} for way in WAYS]
    ways = WAYS if timed and not options.encoder else repeating
    flat = {"input_shape": (x[0, 0].numel() if timed else x[0].numel(),)}
    plain: list[dict[str, Any]] = [] if options.encoder else [{}]
    if options.input_shape:
        yield [{"input_shape": options.input_shape} | way for way in plain + ways]
    yield plain + ways
    if may_be_sequence(x) and not trial.taken:
        # A signal that every step sees whole. If it has as many channels as steps, its shape must say so.
        whole = {"input_shape": tuple(x.shape[1:])} if steps == x.shape[1] else {}
        yield [whole | way for way in repeating]
    if x.ndim > 2 + timed:
        yield [flat | way for way in plain + ways]
    if x.ndim == 4 and not options.encoder:
        # An image as a sequence: of its rows, or of its pixels.
        shapes = (x.shape[1] * x.shape[2], x.shape[3]), (x[0, 0].numel(), x.shape[1])
        yield [{"input_shape": shape} | way for shape in shapes for way in plain + WAYS[:3]]


def _flags(way: dict[str, Any]) -> str:
    values = {key: ",".join(map(str, value)) if key == "input_shape" else value for key, value in way.items()}
    flags = [f"--{key.replace('_', '-')} {shlex.quote(str(value))}" for key, value in values.items()]
    return " ".join(flags) or "none of --loop, --layout and --input-shape"
