"""Finding out, by trial, which batches a model takes and how its outputs are laid out."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from spikeproof.adapters.comparing import Misfit, differ, failures_explained, moved_by_companions
from spikeproof.adapters.foreign.calling.axes import FEWER, MORE, SampleAxis, find_sample_axis
from spikeproof.adapters.foreign.calling.driver import Driver
from spikeproof.adapters.foreign.calling.inputs import has_time
from spikeproof.adapters.foreign.calling.outputs import Readout
from spikeproof.adapters.state import FreshState
from spikeproof.errors import InputError
from spikeproof.records.flags import Driving

ODD_BATCH = 7  # It divides no usual batch size, so a model that folds to one of those mixes its samples.
USUAL_BATCHES = (16, 32, 64, 128, 10, 100, 8, 4, 2, 1)
LARGEST_BATCH, MOST_VALUES = 512, 2**23  # For sizes that the user did not name, lest memory run out.


@dataclass(frozen=True)
class Trial:
    """Passes without gradients on copies of the clean inputs `x`, each from a fresh state and the same draw."""

    model: nn.Module
    x: Tensor
    state: FreshState
    same_draw: Callable[[], AbstractContextManager[object]]
    batch_size: int
    taken: str | None = None

    def batch(self, size: int) -> Tensor:
        return self.x[torch.arange(size) % len(self.x)]

    @torch.no_grad()
    def outputs(self, driver: Driver, x: Tensor) -> Tensor:
        with failures_explained(x), self.same_draw(), self.state.one_pass():
            return driver.outputs(x).clone()

    def mixes_samples(self, driver: Driver, size: int) -> bool:
        """Whether a sample's logits depend on the others. Noise that no seed fixes leaves that open."""

        def logits(x: Tensor) -> Tensor:
            return driver.readout.logits(self.outputs(driver, x)).float()

        x = self.batch(size)
        return bool(moved_by_companions(logits, x, [0])) and not differ(logits(x), logits(x))


def fit_driver(trial: Trial, options: Driving, classes: int | None = None) -> Driver:
    """A driver that has been seen to work. `classes` is the data's number, which a population code needs."""
    driver = Driver(trial.model, options, trial.taken, _declared_batch(trial.model))
    try:
        driver = with_readout(trial, driver)
        if not driver.fixed_batch and trial.mixes_samples(driver, ODD_BATCH):
            driver = _for_fixed_batch(trial, driver) or driver
    except Misfit as misfit:
        fixed = _for_fixed_batch(trial, driver, *map(int, re.findall(r"\d+", str(misfit.__cause__))[:8]))
        if fixed is None:
            raise
        driver = fixed
    if not (driver.fixed_batch or _takes_one_sample(trial, driver)):
        driver = replace(driver, smallest_batch=FEWER)
    outputs = trial.outputs(driver, trial.batch(MORE))
    steps = driver.readout.steps(outputs)
    _check_reduction(steps, options, outputs.shape)
    readout = replace(driver.readout, group=_group(steps.shape[2], classes) if options.population else 1)
    return replace(driver, readout=readout, notes=list(_notes(driver, steps, readout.group)))


def with_readout(trial: Trial, driver: Driver) -> Driver:
    """Learn the layout of the outputs from those for two batches."""
    x, options = trial.batch(MORE), driver.options
    more, fewer = trial.outputs(driver, x), trial.outputs(driver, x[:FEWER])
    axis, time_last = find_sample_axis(fewer, more, driver.fixed_batch, options.layout == "N*T"), False
    if driver.fixed_batch == 1 and more.ndim == 2:  # Nothing can be compared, and every row is the sample's.
        axis = SampleAxis(folded=len(more))
    sizes = [] if axis is None else [size for size in axis.time_first(more).shape[2:] if size > 1]
    if axis == SampleAxis() and more.ndim == 3 and len(sizes) == 2:
        timed = has_time(x, options, driver.taken)
        steps = len(driver.model_input(x)) if options.sequenced else timed and x.shape[1]
        axis, time_last, sizes = SampleAxis(time_second=True), sizes[0] != sizes[1] == steps, sizes[1:]
    if axis is None or len(sizes) > 1 or 0 < axis.axis == more.ndim - 1:
        raise Misfit(
            f"For {FEWER} and {MORE} samples the model returns {list(fewer.shape)} and {list(more.shape)}. "
            "Expected [N, classes], [T, N, classes] or [N, T, classes]."
        )
    return replace(driver, readout=Readout(axis, time_last, options.reduce or "mean"))


def _declared_batch(model: nn.Module) -> int | None:
    """Sinabs' Squeeze layers unfold [N·T] by their `batch_size`. With another N they mix samples, often unseen."""
    layers = (part for part in model.modules() if type(part).__module__.startswith("sinabs."))
    sizes = {size for part in layers if type(size := getattr(part, "batch_size", None)) is int and size > 0}
    return sizes.pop() if len(sizes) == 1 else None


def _takes_one_sample(trial: Trial, driver: Driver) -> bool:
    expected = driver.readout.logits(trial.outputs(driver, trial.batch(FEWER)))[:1].shape
    with suppress(Misfit, IndexError, RuntimeError):
        return driver.readout.logits(trial.outputs(driver, trial.batch(1))).shape == expected
    return False


def _for_fixed_batch(trial: Trial, driver: Driver, *mentioned: int) -> Driver | None:
    """A driver for the batch size that is built into the model, if there is one.

    A model that folds its input to F rows mixes samples once it gets more than F, and may run on a divisor
    of F too, as another network. So F is the largest size at which the samples stay apart.
    """
    limit = max(trial.batch_size, min(LARGEST_BATCH, MOST_VALUES // trial.x[0].numel()))

    def fitted(size: int) -> Driver | None:
        with suppress(Misfit):
            candidate = with_readout(trial, replace(driver, fixed_batch=size))
            return None if trial.mixes_samples(candidate, size) else candidate
        return None

    def fails(size: int) -> bool:
        with suppress(Misfit):
            trial.outputs(replace(driver, fixed_batch=size), trial.batch(size))
            return False
        return True

    own = [value for part in trial.model.modules() for key, value in vars(part).items() if "batch" in key]
    sizes = dict.fromkeys(
        size for size in (*own, trial.batch_size, *mentioned, *USUAL_BATCHES) if type(size) is int
    )
    found = next(filter(None, (fitted(size) for size in sizes if 0 < size <= limit)), None)
    while found and (size := found.fixed_batch):
        if size > limit:
            return None
        if larger := next(
            filter(None, (fitted(size * k) for k in (2, 3, 5, 7) if size * k <= 2 * limit)), None
        ):
            found = larger
        else:
            # A model that takes every smaller batch, and mixes larger ones, has no fixed size but a fault.
            return found if fails(size + 1) or (size > FEWER and not fitted(size - 1)) else None
    return None


def _check_reduction(steps: Tensor, options: Driving, shape: torch.Size) -> None:
    if len(steps) == 1 and options.reduce and not options.sequenced:
        raise InputError(
            f"--reduce is {options.reduce}, but the model's output {list(shape)} has no time axis. Leave it out."
        )
    if options.reduce == "first" and not torch.allclose(
        steps.float(), steps.float().round().abs(), atol=1e-5
    ):
        raise InputError(
            "--reduce first looks for each output's first spike, but the outputs are not spikes. "
            "Choose the spikes with --output, or another --reduce."
        )


def _group(outputs: int, classes: int | None) -> int:
    if not classes or outputs % classes:
        raise InputError(
            f"--population gives each class the same number of outputs, but the model has {outputs} and the "
            f"data has {classes} classes. Give data with all of the model's classes."
        )
    return outputs // classes


def _notes(driver: Driver, steps: Tensor, group: int) -> Iterator[str]:
    if len(steps) > 1 and not driver.options.reduce:
        yield f"The logits are the mean of the outputs at {len(steps)} steps; --reduce changes that."
    if group > 1:
        yield f"The {steps.shape[2]} outputs are read as {steps.shape[2] // group} classes of {group} neighbours."
    if driver.loop and driver.loop.passed_back:
        yield f"State that the model returns is passed back at each step: {', '.join(driver.loop.passed_back)}."
    if driver.fixed_batch:
        yield f"The model takes only batches of {driver.fixed_batch}, so smaller ones are filled with copies."
