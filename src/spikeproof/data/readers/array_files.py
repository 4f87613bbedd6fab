"""Sets with one ready sample in each .npy or .npz, such as the frames that SpikingJelly caches."""

from dataclasses import replace
from pathlib import Path

from spikeproof.data.arrays import COUNTS, MAX_CHANNELS, Form, usual_axes
from spikeproof.data.collection import Collection
from spikeproof.data.dataset import Rearranged
from spikeproof.data.formats.limits import MAX_FRAME_CELLS, check_limit
from spikeproof.data.formats.npy import ArrayDecoder, fits_int16, read_sample
from spikeproof.data.options import DataOptions
from spikeproof.data.storage.listing import Listing
from spikeproof.errors import InputError
from spikeproof.records.input import standard_order


def collect_array_files(listing: Listing, first: Path, options: DataOptions) -> Collection:
    """Every sample is taken as it stands, and must be like the one in `first`."""
    sample = read_sample(first)
    check_limit(sample.size, MAX_FRAME_CELLS, "values", first)
    given = options.given_axes
    if given and len(given) != sample.ndim:
        raise InputError(
            f"--axes names {len(given)} axes ({given}), but {first} has the shape {list(sample.shape)}."
        )
    are_frames = "T" in given if given else sample.ndim == 4 and sample.shape[1] <= MAX_CHANNELS
    if not (are_frames or options.range) or not (1 <= sample.ndim <= 4 and sample.size):
        raise InputError(
            f"{first} holds an array of shape {list(sample.shape)}, which is no frames [T, 2, H, W]. If it is a "
            "ready sample, give its range, as in --range 0,1. The order of unnamed columns cannot be told, so "
            "save events with np.savez(path, x=x, y=y, t=t, p=p)."
        )
    if options.size or options.binary:
        raise InputError(
            f"{listing.name} holds ready samples, which are not changed. Leave size and binary out."
        )
    are_counts = fits_int16(sample) and sample.min() >= 0
    axes = standard_order(given) if given else usual_axes(sample.shape, are_counts)
    are_events = "T" in axes and (are_counts or not options.range)
    form = Form(axes, options.bounds or COUNTS, "events" if are_events else "values", False, given, not given)
    # Frames of counts are by far the largest sets, and this halves their cache.
    dtype = "int16" if are_frames and are_counts and sample.any() else "float32"
    found = listing.decode_once(ArrayDecoder(sample.shape, dtype, form.range), form, options)
    if given and given != axes:
        found.parts = {
            role: replace(part, store=Rearranged(part.store, given, axes))
            for role, part in found.parts.items()
        }
    return found
