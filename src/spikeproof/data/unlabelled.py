"""Unlabelled files as inputs for a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spikeproof.data.arrays import inputs_like, to_float
from spikeproof.data.events import Events
from spikeproof.data.formats.images import fit, open_image
from spikeproof.data.formats.npy import read_npy, read_npz
from spikeproof.data.formats.recordings import is_recording, read_events
from spikeproof.data.formats.signatures import format_of
from spikeproof.data.options import DataOptions
from spikeproof.data.readers.arrays import find_keys
from spikeproof.data.readers.recordings import convention_for, framing_for
from spikeproof.errors import InputError
from spikeproof.records.input import InputSpec


def read_inputs(path: Path, spec: InputSpec, options: DataOptions | None = None) -> Tensor:
    """float32 [n, *spec.shape] from an image, a recording, a .npy or a .npz, prepared as a test set would be."""
    shape, kind, options = spec.shape, format_of(path), options or DataOptions()
    recorded = is_recording(path)
    if kind in ("npy", "npz") and not recorded:
        return _from_array(
            read_npy(path) if kind == "npy" else _choose_array(read_npz(path), path), spec, options, path
        )
    takes_events = spec.kind == "frames"
    if takes_events and kind != "image":
        return _from_events(read_events(path, convention_for(path, options)), shape, options, path)
    if takes_events or recorded:
        found, expected = ("an image", "event frames") if takes_events else ("an event recording", "images")
        raise InputError(f"{path} is {found}, but the model takes {expected} of shape {list(shape)}.")
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(
            f"The model takes samples of {list(shape)}, which {path} cannot give. Use a .npy file."
        )
    return to_float(torch.from_numpy(fit(open_image(str(path)), shape)[None].copy()), scaled=True)


def _choose_array(arrays: dict[str, np.ndarray], path: Path) -> np.ndarray:
    inputs = {role: pair[0] for role, pair in find_keys(arrays, str(path)).items() if 0 in pair}
    keys = [inputs[role] for role in ("all", "test", "validation", "train") if role in inputs] or list(arrays)
    if not inputs and len(keys) != 1:
        raise InputError(
            f"{path} holds {', '.join(arrays) or 'nothing'}. Expected the inputs under the key x."
        )
    return arrays[keys[0]]


def _from_array(array: np.ndarray, spec: InputSpec, options: DataOptions, path: Path) -> Tensor:
    """One sample or several. They have the axes of the training data, unless only another usual order fits."""
    orders = [options.given_axes or spec.given, spec.axes]
    if spec.axes.endswith("CHW"):
        orders += [spec.axes[:-3] + "HWC", *[spec.axes[:-3] + "HW"] * (spec.shape[-3] == 1)]
    for order in (order for order in orders if set(order) <= set(spec.axes)):
        if spec.shape_in(order) in (array.shape, array.shape[1:]):
            return inputs_like(spec, array.reshape(-1, *spec.shape_in(order)), order, str(path))
    raise InputError(
        f"{path} has shape {list(array.shape)}, but the model takes samples of {list(spec.shape)}."
    )


def _from_events(events: Events, shape: tuple[int, ...], options: DataOptions, path: Path) -> Tensor:
    """Without the option `size`, the model's frames are the sensor. With it, any sensor is scaled to them."""
    sensor = (events.sensor or events.reach) if options.size else (shape[2], shape[3])
    framing = replace(framing_for(sensor, options), frames=shape[0])
    if framing.shape != shape:
        raise InputError(
            f"{path} gives frames of shape {list(framing.shape)}, but the model takes {list(shape)}."
        )
    return torch.from_numpy(framing(events, path)).float()[None]
