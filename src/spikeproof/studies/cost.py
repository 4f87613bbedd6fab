"""What a study will cost, from one timed step of each distinct run. The step also shows that it builds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from spikeproof import progress, seeds
from spikeproof.attacks.pgd import perturb
from spikeproof.data import sources
from spikeproof.data.dataset import Dataset
from spikeproof.data.options import DataOptions
from spikeproof.defenses.base import Step
from spikeproof.errors import InputError, is_out_of_memory
from spikeproof.nn.modes import evaluating, frozen
from spikeproof.nn.random import random_layers
from spikeproof.records.run import is_run
from spikeproof.runs.assembly import make_defenses
from spikeproof.runs.resolve import Request
from spikeproof.runs.run import Run
from spikeproof.studies.folder import StudyFolder
from spikeproof.studies.grid import StudyCell
from spikeproof.studies.measure import check_audit, is_audited
from spikeproof.training.initial_model import starting_model
from spikeproof.training.update import Updater

# The papers' data sets as (one image or frame, classes, training samples), for a dry run without them.
STAND_INS = {
    "cifar10": ((3, 32, 32), 10, 50_000),
    "cifar100": ((3, 32, 32), 100, 50_000),
    "imagenet": ((3, 224, 224), 1000, 1_281_167),
    "cifar10-dvs": ((2, 128, 128), 10, 9_000),
    "dvs-gesture": ((2, 128, 128), 11, 1_176),
}
# Rough gradient passes per audited sample, for a deterministic model and for a randomized one.
AUDIT_PASSES = {"quick": (80, 500), "standard": (300, 1800), "thorough": (6000, 20_000)}
PASSES_PER_NAMED_ATTACK = 12
TIMED_PIXELS = 50_000
SLOW_STEP_SECONDS = 0.5


@dataclass
class Cost:
    runs: int = 0
    audits: int = 0
    training_seconds: float = 0.0
    audit_seconds: float = 0.0
    errors: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return (
            f"Still to do: {self.runs} runs (roughly {duration(self.training_seconds)}) and {self.audits} audits "
            f"(roughly {duration(self.audit_seconds)}), judged from one timed step of each run."
        )


@dataclass(frozen=True)
class SamplePace:
    """Seconds per sample."""

    training: float
    gradient: float
    randomized: bool


def estimate(
    cells: Sequence[StudyCell],
    home: StudyFolder,
    device: torch.device,
    paces: dict[Path, SamplePace] | None = None,
) -> Cost:
    """Finished runs, and those already in `paces`, cost nothing. A cell that cannot take a step is in `errors`."""
    cost, paces = Cost(), {} if paces is None else paces

    def pace_of(request: Request) -> SamplePace:
        if twin := request.twin():
            pace_of(twin)
        if (folder := home.run_folder(request)) not in paces:
            paces[folder] = _time_one_step(request, device, cold=not paces)
            run = Run(folder) if is_run(folder) else None
            if not (run and run.finished):
                epochs = request.recipe.epochs - (len(run.metrics) if run else 0)
                cost.runs += 1
                cost.training_seconds += paces[folder].training * epochs * _training_samples(request)
        return paces[folder]

    with progress.track("timing one step of each run", len(cells)) as advance:
        for cell in cells:
            try:
                check_audit(cell, home)
                if not is_audited(home.audit_folder(cell)):
                    cost.audits += 1
                    if cell.substitute:
                        pace_of(home.request(cell, cell.substitute))
                    if cell.target is None:
                        cost.audit_seconds += _audit_seconds(cell, pace_of(home.request(cell, cell.train)))
            except Exception as error:
                cost.errors[str(cell)] = explain(error)
            advance(1)
    return cost


def load_or_stand_in(location: str, options: DataOptions) -> Dataset:
    """The data set, or, for one of the papers' that is not at hand, random samples of its shape."""
    try:
        return sources.load(location, options, download=False)
    except InputError:
        if location not in STAND_INS:
            raise
    (channels, *sides), classes, _ = STAND_INS[location]
    shape = (channels, *([options.size] * 2 if options.size else sides))
    shape = (options.frames, *shape) if channels == 2 else shape
    x = torch.rand(16, *shape, generator=seeds.generator(location))
    x, y = x.round() if channels == 2 else x, torch.arange(len(x)) % 2
    progress.say(f"{location} is not at hand: random samples of {list(shape)} stand in for it.")
    dataset = sources.load({"x_train": x, "y_train": y, "x_test": x[:2], "y_test": y[:2]})
    return dataset.numbered_as([str(label) for label in range(classes)])


def explain(error: Exception) -> str:
    if is_out_of_memory(error):
        return "The machine ran out of memory. Lower the batch_size of train or of audit."
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _training_samples(request: Request) -> float:
    recipe, train = request.recipe, request.dataset.train
    available = STAND_INS[recipe.data][2] if recipe.data in STAND_INS else len(train or ())
    return min(available, recipe.train_samples or available) * (1 - recipe.validation)


def _audit_seconds(cell: StudyCell, pace: SamplePace) -> float:
    passes = AUDIT_PASSES.get(cell.audit["level"], (0, 0))[pace.randomized]
    passes += PASSES_PER_NAMED_ATTACK * len(cell.audit["attacks"])
    return pace.gradient * passes * cell.audit.get("samples", 1000)


def _time_one_step(request: Request, device: torch.device, cold: bool) -> SamplePace:
    recipe, train = request.recipe.model_copy(update={"accumulate": 1}), request.dataset.train
    if train is None:
        raise InputError(f"{request.dataset.name} has only test samples. Give data with a training split.")
    size = max(2, TIMED_PIXELS // torch.Size(request.dataset.shape).numel()) * (
        1 if device.type == "cpu" else 4
    )
    sample = train.subset(slice(min(size, recipe.batch_size)))
    defenses = make_defenses(recipe, request.code)
    model = starting_model(request, defenses, sample, None, device).called
    update = Updater(recipe, model, list(defenses.values()))
    x, y = sample.take(slice(None)).to(device), sample.labels.to(device)
    # At the run's end, where every warm-up is over.
    step = Step(
        model,
        x,
        x,
        y,
        request.threat,
        seeds.generator(0, device=device),
        progress=0.99,
        samples=len(train),
        spec=request.dataset.spec,
    )

    def timed(work: Callable[[], torch.Tensor]) -> float:
        """Quick work, and work that may have compiled a kernel, is timed again without that set-up."""
        for _ in range(2):
            started = time.perf_counter()
            if not work().isfinite().all():
                raise InputError("The first step is not finite. Check the recipe's rates and weights.")
            if (seconds := time.perf_counter() - started) > SLOW_STEP_SECONDS and not cold:
                break
        return seconds / len(y)

    def attack() -> torch.Tensor:
        return perturb(
            lambda x: step.task_loss(step.logits_on(x)),
            x,
            request.threat,
            steps=1,
            step_size=0,
            random_start=False,
        )

    with seeds.global_seed(0, device=device):
        training = timed(lambda: update(step))
        with evaluating(model), frozen(model):
            return SamplePace(training, timed(attack), bool(random_layers(model)))
