"""Sets of encoded images: choosing their shape, and whether they are cached or streamed."""

import math
from statistics import median, multimode

import numpy as np

from spikeproof.data.arrays import IMAGES
from spikeproof.data.collection import Collection
from spikeproof.data.formats.images import (
    PHOTO_SIDE,
    ImageDecoder,
    UnexpectedColourError,
    has_colour,
    open_image,
)
from spikeproof.data.formats.limits import GIB
from spikeproof.data.options import DataOptions
from spikeproof.data.storage.cache import Record, remembered
from spikeproof.data.storage.listing import Faults, Listing
from spikeproof.data.storage.stores import StreamedStore
from spikeproof.data.storage.workers import default_workers, thinned, with_skip_advice
from spikeproof.errors import InputError
from spikeproof.hashing import digest

IMAGES_TO_JUDGE_BY = 64
MAX_NATIVE_SIDE = 256
STANDARD_SIDE = 224
MAX_CACHED_BYTES = 8 * GIB


def collect_images(listing: Listing, options: DataOptions) -> Collection:
    survey = remembered("surveys", listing.identity(), lambda: _survey(listing, options))
    are_photos = survey["longer_side"] > MAX_NATIVE_SIDE
    side = options.size or (STANDARD_SIDE if are_photos else None)
    shape = (survey["channels"], *((side, side) if side else survey["size"]))
    if not side and survey["is_mixed"]:
        listing.notes.append(
            f"The images differ in size, and are brought to the commonest, {shape[2]}×{shape[1]}."
        )
    # Photographs are streamed even if they would fit, since training crops them from their full size.
    if (are_photos and shape[1] >= PHOTO_SIDE) or math.prod(shape) * len(listing.sources) > MAX_CACHED_BYTES:
        return _stream(listing, shape, survey["hash"], options)
    if shape[0] == 1:
        grey = remembered("greys", listing.identity(), lambda: _try_as_grey(listing, shape, options))
        shape = (grey["channels"], *shape[1:])
    return listing.decode_once(ImageDecoder(shape), IMAGES, options)


def _try_as_grey(listing: Listing, shape: tuple[int, ...], options: DataOptions) -> Record:
    """Only decoding every image shows that none has colour. If none has, that work is then in the cache."""
    try:
        listing.decode_once(ImageDecoder(shape), IMAGES, options)
    except UnexpectedColourError:
        return {"channels": 3}
    return {"channels": 1}


def _survey(listing: Listing, options: DataOptions) -> Record:
    """What a spread of the images is like."""
    sizes, greys, colours, hashes, faults = [], 0, 0, [], []
    for source in thinned(listing.sources, IMAGES_TO_JUDGE_BY):
        try:
            image = open_image(source)
        except InputError as fault:
            faults.append(fault)
            continue
        sizes.append((image.height, image.width))
        greys += image.mode == "L"
        colours += bool(colours) or has_colour(image)
        hashes.append(digest(np.asarray(image)))
    if not sizes:
        raise InputError(
            f"None of the {len(faults)} images of {listing.name} that were tried can be read. {faults[0]}"
        )
    if faults and not options.skip_bad:
        raise with_skip_advice(faults[0])
    return {
        # A few grey images in a colour format leave a grey set grey, and the other way round.
        "channels": 1 if greys >= len(sizes) / 4 and not colours else 3,
        "size": _commonest(sizes),
        "longer_side": median(map(max, sizes)),
        "is_mixed": len(set(sizes)) > 1,
        "hash": digest(hashes),
    }


def _commonest(sizes: list[tuple[int, int]]) -> tuple[int, int]:
    """Of several sizes that are equally common, the middle one."""
    tied = sorted(multimode(sizes), key=lambda size: (math.prod(size), size))
    return tied[len(tied) // 2]


def _stream(listing: Listing, shape: tuple[int, ...], surveyed: str, options: DataOptions) -> Collection:
    """Hashing every image would take as long as an epoch, so the hash covers the survey and each file's size."""
    faults = _find_faults(listing, options) if options.skip_bad else {}
    sources = listing.without(faults, listing.sources)
    workers = default_workers() if options.workers is None else options.workers
    return listing.collect(
        StreamedStore(sources, shape, workers), IMAGES, digest(surveyed, listing.sizes), faults
    )


def _find_faults(listing: Listing, options: DataOptions) -> Faults:
    def check_all() -> Record:
        faults: Faults = {}
        for _ in listing.decode(ImageDecoder((3, 1, 1)), options, faults, "Checking"):
            pass
        return {"faults": list(faults.items())}

    return dict(remembered("faults", listing.identity(), check_all)["faults"])
