"""From a user's model, inputs and flags to the model as it is driven, and to what its input is.

A reader settles what the data alone can tell. What it leaves open, `settle` asks of the model, once. A conversion
stays where only it makes the model run, or where it changes no answer. Where two readings both run and disagree, the
user is asked.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from spikeproof.adapters import adapter_for
from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import differ
from spikeproof.adapters.foreign.adapter import ForeignAdapter
from spikeproof.adapters.foreign.calling.inputs import has_time, may_be_sequence
from spikeproof.data import sources
from spikeproof.data.arrays import GIVE_RANGE, as_labels, inputs_like
from spikeproof.data.classes import numbers
from spikeproof.data.dataset import Dataset
from spikeproof.data.options import DataOptions
from spikeproof.data.sampling import spread
from spikeproof.errors import InputError, unknown
from spikeproof.nn.neuron import LIF
from spikeproof.records.flags import ABOUT_THE_DATA, Driving, Flags
from spikeproof.records.input import InputSpec, rearranged
from spikeproof.records.intervals import wilson
from spikeproof.records.settings import validate

BATCH = 64
LENGTHS_TO_COMPARE = 8
SAMPLES_TO_COMPARE, SAMPLES_TO_PREPARE, SAMPLES_TO_SCORE = 8, 16, 256


@dataclass(frozen=True)
class Driven:
    """A user's model with its data. Inside spikeproof, samples are floats in the standard order of axes."""

    adapter: Adapter
    dataset: Dataset
    driving: Driving

    @property
    def spec(self) -> InputSpec:
        return self.dataset.spec

    @contextmanager
    def prepared(self, batch_size: int = BATCH) -> Iterator[None]:
        """`Adapter.prepared`, on a few of the samples."""
        x = first_samples(self.dataset, min(SAMPLES_TO_PREPARE, batch_size)).to(self.adapter.device)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            with torch.enable_grad():
                stack.enter_context(self.adapter.prepared(x, batch_size, len(self.dataset.classes)))
            yield

    def module(self, batch_size: int = BATCH) -> nn.Module:
        """The model as a plain module from such samples to logits. It shares the model's weights, mode and gradient.

        This inspects the model, so keep the result.
        """
        with self.prepared(batch_size):
            called = self.adapter.called
        called.training = self.adapter.model.training
        return called

    def inputs(self, x: Any, where: str = "x") -> Tensor:
        """Another batch like the user's first, checked and converted as that one was."""
        return inputs_like(self.spec, x, self.spec.given, where)

    def as_given(self, x: Tensor) -> Tensor:
        """Samples back in the order of the user's arrays. Bytes that were divided by 255 stay so."""
        return rearranged(x, self.spec.axes, self.spec.given)


def drive(model: nn.Module, x: Any, y: Any = None, **flags: Unpack[Flags]) -> Driven:
    """For a function on the tensors of the user's own loop. A model that runs on x as it is gets it so.

    x may lack its labels, or be a `Dataset` or a `DataLoader`.
    """
    reading, driving = split_flags(flags)
    with torch.inference_mode(False):
        if y is None and isinstance(x, Tensor | np.ndarray) and x.ndim:
            y = torch.zeros(len(x))
        return settle(model, read_samples(x, y, reading), driving, prefer_given=True)


def split_flags(flags: Mapping[str, Any]) -> tuple[DataOptions, Driving]:
    """Those about the data, and those about the model. None means the default."""
    for key in flags.keys() - {*ABOUT_THE_DATA, *Driving.model_fields}:
        raise unknown("flag", key, Flags.__annotations__)
    given = {key: value for key, value in flags.items() if value is not None}
    about_data = {key: given.pop(key) for key in ABOUT_THE_DATA if key in given}
    return validate(DataOptions, about_data, "Flags"), validate(Driving, given, "Flags")


def read_samples(x: Any, y: Any, reading: DataOptions, wanted: int | None = None) -> Dataset:
    """Test data from what a user hands to a function: inputs and labels, or one object that holds both."""
    if isinstance(x, Dataset):
        for key in (
            key for key in reading.model_fields_set if getattr(reading, key) != getattr(x.options, key)
        ):
            raise InputError(f"This data has been read already. Give {key} to load_data.")
    return sources.load(
        x if y is None else {"x": x, "y": as_labels(y)}, reading, purpose="test", wanted=wanted
    )


def first_samples(dataset: Dataset, count: int) -> Tensor:
    return dataset.test.take(spread(len(dataset.test), count))


def settle(
    model: nn.Module, dataset: Dataset, driving: Driving, batch_size: int = BATCH, prefer_given: bool = False
) -> Driven:
    """The model with `dataset` in the axes that it takes, and with labels that index its outputs."""
    ungrouped = driving.model_copy(update={"population": False})

    def logits_for(reading: Dataset, count: int = SAMPLES_TO_COMPARE) -> Tensor | None:
        """A model that fails here fails again when it is prepared, and then with advice."""
        adapter = adapter_for(model, ungrouped, _with_time(reading, driving).spec)
        try:
            parts = first_samples(reading, count).to(adapter.device).split(batch_size)
            return torch.cat([adapter.first_logits(x, batch_size, None) for x in parts]).cpu()
        except InputError:
            return None

    if given := dataset.as_given():
        dataset = _choose_reading(given, logits_for(given), dataset, logits_for(dataset), prefer_given)
    dataset = _with_time(dataset, driving)
    _check_encoder(dataset.spec, driving)
    if dataset.test.store.lengths is not None:
        _check_padding(adapter_for(model, ungrouped, dataset.spec), dataset, batch_size)
    if driving.population:
        if not dataset.options.classes and (outputs := logits_for(dataset, SAMPLES_TO_SCORE)) is not None:
            _check_groups(outputs, dataset)
    elif dataset.classes != numbers(len(dataset.classes)) and (logits := logits_for(dataset)) is not None:
        # Classes that have names are numbered in their order, which is the model's only if none is missing.
        dataset = dataset.for_outputs(logits.shape[1])
    return Driven(adapter_for(model, driving, dataset.spec), dataset, driving)


def require_time_axis(adapter: Adapter, dataset: Dataset, batch_size: int = BATCH) -> None:
    """Refuse samples whose axis of time nobody has named, unless the model's neurons step along the first alone."""
    spec = dataset.spec
    if spec.time_is_known or adapter.built_in:
        return
    steps = {spec.shape[0]} - set(spec.shape[1:])
    with Driven(adapter, dataset, Driving()).prepared(batch_size):
        if not steps & _time_steps(adapter, first_samples(dataset, 2).to(adapter.device)):
            raise spec.unknown_time()


def _time_steps(adapter: Adapter, x: Tensor) -> set[int]:
    """For how many steps the spiking layers of a prepared model run on the clean inputs x."""
    steps: set[int] = set()
    with ExitStack() as hooks:
        for neuron in (module for module in adapter.model.modules() if isinstance(module, LIF)):
            hooks.enter_context(neuron.register_forward_hook(lambda _, __, spikes: steps.add(len(spikes))))
        adapter.logits(x)
    calls = adapter.probe.spike_map.spikes.values() if isinstance(adapter, ForeignAdapter) else ()
    at_once = (call.layer.shape[0] for call in calls if call.axis.axis == 1)  # [T, N, ...]
    return {*steps, *Counter(call.layer for call in calls).values(), *at_once}


def _choose_reading(
    given: Dataset, plain: Tensor | None, converted: Dataset, pictured: Tensor | None, prefer_given: bool
) -> Dataset:
    """`plain` and `pictured` are the logits under each reading, or None where the model does not run."""
    axes, has_no_channel = converted.spec.given, given.shape != converted.shape
    is_square = len(set(given.shape)) == 1
    if plain is None:
        # If the model takes neither, its error should speak of the likelier shape.
        is_picture = not has_no_channel or is_square or converted.form.scaled
        return converted if pictured is not None or is_picture else given
    if pictured is not None and pictured.shape == plain.shape and not differ(pictured, plain):
        # A few equal answers do not show that all are, so a picture keeps only a channel that it was given.
        return converted if has_no_channel else given
    if pictured is not None and not prefer_given:
        raise InputError(
            f"The model runs on the samples of {given.name} both as they are and as {list(converted.shape)} with "
            f"the axes {converted.spec.axes}, and answers differently. Give --axes {given.spec.taken} if it takes "
            f"them as they are, or --axes {axes}:{converted.spec.axes} if it takes the other."
        )
    if has_no_channel and given.form.scaled and not is_square:
        raise InputError(
            f"The model takes the bytes of {given.name} without a channel, so they may be no pixels. If they are, "
            f"give --axes HW. {GIVE_RANGE}"
        )
    return given


def _with_time(dataset: Dataset, driving: Driving) -> Dataset:
    """Flags that build a sequence say whether samples [A, B] are one, or are shown whole at every step."""
    x, form = torch.empty(1, *dataset.shape, device="meta"), dataset.form
    if not (form.assumed and driving.sequenced and form.given is None):
        return dataset
    if has_time(x, driving):
        axes = ("TF", "TCF", "TCHW")[len(dataset.shape) - 2]
        units = "events" if form.are_counts else form.units
        return replace(dataset, form=form._replace(axes=axes, units=units, assumed=False))
    if may_be_sequence(x) and "T" in form.axes:
        return replace(dataset, form=form._replace(axes="CL" if x.ndim == 3 else "CHW"))
    return dataset


def _check_encoder(spec: InputSpec, driving: Driving) -> None:
    if not driving.encoder or spec.timed:
        return
    ends = torch.tensor(spec.channel_ranges or [spec.range], dtype=torch.float64)
    mean, std = (torch.tensor(values)[:, None] for values in (driving.mean or (0.0,), driving.std or (1.0,)))
    if len({len(ends), len(mean), len(std)} - {1}) > 1:
        return  # The driver names the flag that has too many values.
    low, high = ((ends - mean) / std).aminmax()
    if low < -1e-6 or high > 1 + 1e-6:
        raise InputError(
            f"--encoder turns values from 0 to 1 into spikes, and would get values from {low:.4g} to {high:.4g}. "
            "Bring them into that range with --mean and --std, or encode them inside the model."
        )


def _check_padding(adapter: Adapter, dataset: Dataset, batch_size: int) -> None:
    """A loader's batches differed in length and were brought to one, which must not change the model's answers."""
    test = dataset.test
    assert test.store.lengths is not None
    lengths = test.store.lengths[test.rows]
    for length in lengths.unique()[:-1][:LENGTHS_TO_COMPARE].tolist():
        x = test.take((lengths == length).nonzero()[:batch_size, 0]).to(adapter.device)
        padded, given = (adapter.first_logits(each, batch_size, None) for each in (x, x[:, :length]))
        # A mean over the steps only scales the logits.
        if differ(*(logits / logits.abs().max().clamp_min(1e-30) for logits in (given, padded))):
            raise InputError(
                f"The loader's batches have from {lengths.min()} to {lengths.max()} steps, and the model answers "
                "differently once they are filled up with zeros. Bring every sample to one length in the data set."
            )


def _check_groups(outputs: Tensor, dataset: Dataset) -> None:
    """The data may lack some classes. So every other way to group the outputs must be clearly less accurate."""
    y, width = dataset.test.labels[spread(len(dataset.test), len(outputs))], outputs.shape[1]

    def accuracy(classes: int) -> float:
        return float((outputs.unflatten(1, (classes, -1)).mean(2).argmax(1) == y).double().mean())

    found = len(dataset.classes)
    if width % found:
        return  # The driver refuses that.
    for classes in (count for count in range(found + 1, width // 2 + 1) if width % count == 0):
        if found < 2 or wilson(accuracy(classes), len(y)).high >= accuracy(found):
            raise InputError(
                f"--population cannot tell whether the {width} outputs are {found} classes of {width // found}, or "
                f"{classes} of {width // classes} of which the data lacks some. Give their number with --classes."
            )
