"""Image files of any mode and size, as uint8 [C, H, W]."""

import io
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from spikeproof.data.formats.limits import MAX_PIXELS, check_limit, damaged, reading
from spikeproof.errors import InputError

# Pillow knows many more, some of them by starting other programs.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
# From this side up, inputs follow ImageNet's convention: 256 pixels are cropped to 224.
PHOTO_SIDE = 128
CENTRE_CROP = 224 / 256
# Lossy formats with no grey mode leave the channels of a grey image this far apart.
GREY_TOLERANCE = 3

Box = tuple[float, float, float, float]


class Embedded(NamedTuple):
    """An encoded image within a larger file. `origin` and `row` say where the user has it."""

    path: str
    offset: int
    size: int
    origin: str
    row: int

    def __str__(self) -> str:
        return f"{self.origin}, row {self.row}"

    def read(self) -> bytes:
        with Path(self.path).open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


class UnexpectedColourError(Exception):
    """A set that looked grey has a colour image."""


def open_image(source: str | Embedded) -> Image.Image:
    """The image upright, in mode L or RGB."""
    with reading(source), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About odd metadata, and about sizes that are checked here.
        try:
            file = source if isinstance(source, str) else io.BytesIO(source.read())
            with Image.open(file, formats=FORMATS) as image:
                check_limit(image.width * image.height, MAX_PIXELS, "pixels", source)
                image.load()
                with suppress(Exception):  # Broken metadata is common, and leaves the pixels good.
                    ImageOps.exif_transpose(image, in_place=True)
                return plain(image, source)
        except Image.DecompressionBombError:
            raise InputError(f"{source} declares more than the limit of {MAX_PIXELS:,} pixels.") from None
        except Image.UnidentifiedImageError:
            raise damaged(source, f"it is none of {', '.join(FORMATS)}") from None


def plain(image: Image.Image, where: object) -> Image.Image:
    """Mode L or RGB, with 8 bits a channel, and white behind whatever is transparent."""
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise InputError(f"{where} has values outside [0, {white}]. Save it with 8 or 16 bits a channel.")
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def has_colour(image: Image.Image) -> bool:
    return image.mode != "L" and int(np.ptp(np.asarray(image), axis=2).max()) > GREY_TOLERANCE


def fit(image: Image.Image, shape: tuple[int, ...], box: Box | None = None) -> np.ndarray:
    """uint8 [C, H, W] from `box` of the image, by default its centre. Proportions are kept by cropping."""
    channels, height, width = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if box or image.size != (width, height):
        box = box or _centre(image.width, image.height, width, height)
        image = image.resize((width, height), Image.Resampling.BILINEAR, box)
    return np.ascontiguousarray(np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1))


@dataclass(frozen=True)
class ImageDecoder:
    shape: tuple[int, ...]

    def __call__(self, source: str | Embedded) -> np.ndarray:
        image = open_image(source)
        if self.shape[0] == 1 and has_colour(image):
            raise UnexpectedColourError(str(source))
        return fit(image, self.shape)


@dataclass(frozen=True)
class CropDecoder:
    """Takes the centre, or with a seed the random resized crop, which depends on the seed and row alone."""

    shape: tuple[int, ...]
    seed: int | None

    class Job(NamedTuple):
        source: str | Embedded
        row: int

        def __str__(self) -> str:
            return str(self.source)

    def __call__(self, job: Job) -> np.ndarray:
        image = open_image(job.source)
        if self.seed is None:
            return fit(image, self.shape)
        draws = np.random.default_rng([self.seed % 2**64, job.row])
        return fit(image, self.shape, random_box(image.width, image.height, draws))


def random_box(width: int, height: int, draws: np.random.Generator) -> Box:
    """8% to 100% of the area, with sides in a ratio from 3:4 to 4:3; after ten misses, the centre."""
    for _ in range(10):
        area = width * height * draws.uniform(0.08, 1)
        ratio = math.exp(draws.uniform(math.log(3 / 4), math.log(4 / 3)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws.integers(width - across + 1)), int(draws.integers(height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def _centre(width: int, height: int, across: int, down: int) -> Box:
    """The part that is left by resizing to whole pixels and then cropping, so that one pass does both."""
    share = CENTRE_CROP if min(across, down) >= PHOTO_SIDE else 1
    scale = max(round(across / share) / width, round(down / share) / height)
    wide, high = max(across, int(width * scale + 1e-6)), max(down, int(height * scale + 1e-6))
    left, top = round((wide - across) / 2), round((high - down) / 2)
    return (
        left * width / wide,
        top * height / high,
        (left + across) * width / wide,
        (top + down) * height / high,
    )
