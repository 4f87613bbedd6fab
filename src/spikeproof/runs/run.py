"""A run folder, opened."""

import secrets
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from spikeproof import progress
from spikeproof.attacks.threat import DEFAULT_EPS
from spikeproof.data import sources
from spikeproof.data.arrays import COUNTS, IMAGES, usual_axes
from spikeproof.data.dataset import Dataset, Split
from spikeproof.data.leaks import fingerprints, suspected, without_training_samples
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError
from spikeproof.graph.integer.network import integer_network
from spikeproof.graph.integer.rounding import InputRange
from spikeproof.nn.random import random_layers
from spikeproof.records import run as files
from spikeproof.records.input import Binning, DataSplit, InputSpec
from spikeproof.records.weights import load_weights, read_tensors
from spikeproof.runs.assembly import apply_defenses, bare_model, make_defenses
from spikeproof.runs.origin import Origin
from spikeproof.runs.own_code import UserCode
from spikeproof.runs.recipe import HOLDOUT_KEYS, IN_MEMORY, Recipe, for_inference, kept_and_held, parse_recipe


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.recipe: Recipe = parse_recipe(files.read_recipe(self.folder), str(self.folder / files.RECIPE))

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @cached_property
    def facts(self) -> files.RunFacts:
        return files.read_facts(self.folder)

    @cached_property
    def input(self) -> InputSpec:
        """What the model's input is."""
        return self.facts.input or _implied_input(self.facts, self.data_options())

    @property
    def eps(self) -> list[float | list[float]] | None:
        """The ε that an audit takes by default. A run on events that was given none has none."""
        recipe, has_eps = self.recipe, self.facts.has_eps
        if has_eps is None:
            has_eps = (recipe.norm, recipe.eps, self.input.units) != ("linf", DEFAULT_EPS, "events")
        return [recipe.eps] if has_eps else None

    @property
    def metrics(self) -> list[files.Epoch]:
        return files.read_metrics(self.folder)

    @property
    def finished(self) -> bool:
        return (self.folder / files.WEIGHTS).exists() and len(self.metrics) >= max(self.recipe.epochs, 1)

    def require_weights(self) -> None:
        """Refuse a run that has none yet, and warn of one that is unfinished."""
        if not (self.folder / files.WEIGHTS).exists():
            raise InputError(
                f"{self.folder} has no {files.WEIGHTS} yet. Give the train command again to resume."
            )
        if not self.finished:
            done = f"{len(self.metrics)} of its {self.recipe.epochs} epochs"
            warnings.warn(f"{self.folder} is unfinished: these weights have had {done}.", stacklevel=2)

    def recipe_with(self, settings: Mapping[str, Any]) -> Recipe:
        return for_inference(self.recipe, settings, f"Settings for {self.folder}")

    def data_options(self, settings: Mapping[str, Any] | None = None) -> DataOptions:
        """The options that read data as this run's own was read, changed by `settings`."""
        return self.recipe_with(settings or {}).dataset.as_read_before(
            self.facts.readers, self.facts.orientation
        )

    def load(self, code: Any = (), *, seed: int | None = None, **settings: Any) -> nn.Module:
        """The trained model, on the CPU and in eval mode. See `spikeproof.load`."""
        self.require_weights()
        recipe, user_code = self.recipe_with(settings), UserCode.gather(code)
        model = bare_model(recipe, self.facts.shape, len(self.facts.classes), user_code)
        apply_defenses(model, make_defenses(recipe, user_code), recipe.seed)
        self.load_into(model)
        for layer in random_layers(model):
            layer.salt = secrets.randbits(63) if seed is None else seed
        if recipe.bits and recipe.driving:
            raise InputError(
                f"The model of {self.folder} is driven by flags, so only audit and export can round it. "
                'Load it with bits="none".'
            )
        if recipe.bits:
            model = integer_network(model, self.facts.shape, recipe.bits, InputRange.of(self.input))
        RUN_OF[model] = self
        return model.eval()

    def load_into(self, model: nn.Module) -> None:
        weights = read_tensors(self.folder / files.WEIGHTS)[0]
        for key in (key for key, tensor in weights.items() if not tensor.isfinite().all()):
            raise InputError(
                f"{self.folder / files.WEIGHTS} is damaged: {key} is not finite (NaN or infinity), and training "
                "never stores such weights. Restore the file from a copy, or train again."
            )
        load_weights(model, weights, self.folder)

    def dataset(self, source: Any = None, settings: Mapping[str, Any] | None = None) -> Dataset:
        """The run's own data, or else `source`, read as the run reads its own and checked against the model."""
        options, facts = self.data_options(settings), self.facts
        if source is None:
            dataset = sources.load(self._own_data("the test data"), options)
        else:
            dataset = sources.load(source, options, purpose="test")
            if dataset.content_hash == facts.data_hash and dataset.train is None:
                # The training file itself, which came without a split: only its held-out part is test data.
                dataset = sources.load(source, options)
        for leak in self._leaks(dataset, self.recipe.data if source is None else source):
            if source is None:
                raise InputError(f"{leak} Give the test data with --data.")
            dataset = replace(dataset, leak=leak)
        dataset = self._ordered(dataset.numbered_as(facts.classes))
        if dataset.shape != facts.shape or int(dataset.test.labels.max()) >= len(facts.classes):
            raise InputError(
                f"{dataset.name} has samples of {list(dataset.shape)} in {len(dataset.classes)} classes, and "
                f"{self.folder} was trained on {list(facts.shape)} in {len(facts.classes)}. Use data that matches."
            )
        return dataset

    def test_data(self, source: Any = None, settings: Mapping[str, Any] | None = None) -> Dataset:
        """`dataset`, with the training samples taken out of its test set, or else with its `leak`."""
        dataset, own = self.dataset(source, settings), self.input
        is_made_alike = dataset.spec.binning in (None, own.binning) and dataset.spec.size == own.size
        if is_made_alike and (seen := self.seen(dataset)) is not None:
            # What is known sample by sample needs no suspicion.
            return without_training_samples(replace(dataset, leak=None), seen)
        return suspected(dataset, own.split)

    def seen(self, at_hand: Dataset | None = None) -> np.ndarray | None:
        """The fingerprints of the samples that these weights were trained on, if they can all be told."""
        if (self.folder / files.SEEN).exists():
            return read_tensors(self.folder / files.SEEN)[0]["fingerprints"].numpy().view(np.uint64)
        # A run without that file can read its data again.
        with suppress(InputError), progress.shown(False):
            if not (at_hand and at_hand.train and at_hand.content_hash == self.facts.data_hash):
                at_hand = sources.load(self.recipe.data, self.data_options(), download=False)
            if at_hand.train and at_hand.hashes == self.facts.hashes:
                return trained_on(self.recipe, at_hand.train)
        return None

    def validation(self, source: Any = None) -> Dataset:
        """The run's data, with the samples that training held out in place of the test set."""
        dataset = sources.load(self._own_data("that data") if source is None else source, self.data_options())
        if dataset.train is None or dataset.content_hash != self.facts.data_hash:
            raise InputError(
                f"{dataset.name} is not what {self.folder} was trained on, so it lacks that run's validation "
                "samples. Give the training data with --data."
            )
        _, held = kept_and_held(self.recipe, dataset.train)
        for start in self._starts():
            if torch.isin(held.rows, kept_and_held(start.recipe, dataset.train)[0].rows).any():
                raise InputError(
                    f"{self.folder} started from {start.folder}, which trained on some of its validation samples. "
                    f"Train both with the same {', '.join(HOLDOUT_KEYS)}."
                )
        dataset = self._ordered(dataset)
        return replace(dataset, name=f"{dataset.name} (validation)", split_name="validation", test=held)

    def _own_data(self, wanted: str) -> str:
        data = self.recipe.data
        if data in sources.NAMES or (data != IN_MEMORY and Path(data).expanduser().exists()):
            return data
        where = "data in memory" if data == IN_MEMORY else f"{data}, which does not exist here"
        raise InputError(f"{self.folder} was trained on {where}. Give {wanted} with --data.")

    def _ordered(self, dataset: Dataset) -> Dataset:
        """A model of the user's takes its axes in the order that they named."""
        return dataset.for_standard_order() if self.input.taken == self.input.axes else dataset

    def _leaks(self, dataset: Dataset, source: Any) -> Iterator[str]:
        """Each reason to think that these weights have seen the test samples of `dataset`, read from `source`."""
        if dataset.content_hash == self.facts.data_hash:
            for start in self._starts():
                if start.facts.split_hash != self.facts.split_hash:
                    yield (
                        f"{self.folder} started from {start.folder}, which split {dataset.name} otherwise and so "
                        "trained on some of its test samples."
                    )
        elif isinstance(source, str | Path) and (
            source == self.recipe.data or Path(source).resolve() == Path(self.recipe.data).resolve()
        ):
            yield f"{source} has changed since {self.folder} was trained, so its test set may hold training samples."

    def _starts(self) -> Iterator["Run"]:
        """The runs on the same data whose weights this one started from, directly or through others."""
        run, seen = self, {self.folder.resolve()}
        while (
            (folder := Origin(run.recipe.init).run) and folder not in seen and (folder / files.FACTS).exists()
        ):
            seen.add(folder)
            if (run := Run(folder)).facts.data_hash == self.facts.data_hash:
                yield run


# The run of each model that was loaded or trained, so that its audit in Python knows what the command line would.
RUN_OF: WeakKeyDictionary[nn.Module, Run] = WeakKeyDictionary()


def run_of(model: nn.Module) -> Run | None:
    """The run that trained `model`, or a network that it wraps."""
    return next((RUN_OF[part] for part in model.modules() if part in RUN_OF), None)


def unseen_by(run: Run | None, dataset: Dataset) -> Dataset:
    """`dataset`, with its own training samples and those of `run` taken out of its test set, or with its `leak`."""
    return without_training_samples(dataset, also=run.seen(dataset) if run else None)


def trained_on(recipe: Recipe, available: Split) -> np.ndarray | None:
    """The fingerprints of what `recipe` trains on, and of what the run that it starts from did, if all are known."""
    folder = Origin(recipe.init).run
    if folder and (folder / files.FACTS).exists() and not (folder / files.SEEN).exists():
        return None
    earlier = Run(folder).seen() if folder and (folder / files.SEEN).exists() else None
    if available.streamed:
        return None
    own = fingerprints(kept_and_held(recipe, available)[0])
    return np.unique(own if earlier is None else np.concatenate([own, earlier]))


def _implied_input(facts: files.RunFacts, options: DataOptions) -> InputSpec:
    """For a run that does not store it. Frames are taken to be binned as its recipe says, if their number fits."""
    are_counts = len(facts.shape) == 4 or options.bounds == COUNTS
    axes = usual_axes(facts.shape, are_counts)
    are_events = "T" in axes and (options.bounds or COUNTS)[0] == 0
    binning = Binning(
        frames=options.frames, by=options.binning, binary=options.binary, orientation=options.orientation
    )
    seed = options.split_seed if facts.split.startswith("stratified") else None
    return InputSpec(
        shape=facts.shape,
        axes=axes,
        given=axes,
        taken=axes,
        range=options.bounds or (COUNTS if are_events else IMAGES.range),
        units="events" if are_events else "values" if options.range else "pixels",
        size=options.size,
        binning=binning if are_events and facts.shape[0] == options.frames else None,
        readers=facts.readers,
        split=DataSplit(
            data=facts.data,
            data_hash=facts.data_hash,
            name=facts.split,
            hash=facts.split_hash,
            seed=seed,
            samples=facts.train_samples + facts.validation_samples,
        ),
    )


def load(run: str | Path | Run, code: Any = (), *, seed: int | None = None, **settings: Any) -> nn.Module:
    """The model of a run folder, on the CPU and in eval mode.

    `code` hands over your own model or defenses, if the run was trained with them: `file.py:name`
    references or the objects themselves. `settings` change recipe keys for inference, as in
    `load(run, stod={"kernels": False})`. A randomized model draws from the system's randomness, as its audit
    assumes, unless it gets a `seed`.
    """
    return Run(Path(run)).load(code, seed=seed, **settings)
