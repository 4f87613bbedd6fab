import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from spikeproof.data import unlabelled
from spikeproof.data.formats.images import fit, open_image, random_box
from spikeproof.data.options import DataOptions
from spikeproof.errors import InputError
from spikeproof.records.input import InputSpec
from tests.data.writers import encoded, nmnist, npy, npz, pixels, put, random_events

COLOUR = pixels(0, 6, 9)
GREY = COLOUR[..., 0]
PICTURE = Image.fromarray(COLOUR)


def rotated(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise for viewing.
    return encoded(np.rot90(COLOUR), format, exif=exif)


def with_palette():
    image = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
    image.putpalette(COLOUR.tobytes())
    return encoded(image)


SAME = {
    "bmp": (encoded(COLOUR, "BMP"), COLOUR),
    "tiff": (encoded(COLOUR, "TIFF"), COLOUR),
    "webp": (encoded(COLOUR, "WEBP", lossless=True), COLOUR),
    "rgba": (encoded(PICTURE.convert("RGBA")), COLOUR),
    "cmyk": (encoded(PICTURE.convert("CMYK"), "TIFF"), COLOUR),
    "palette": (with_palette(), COLOUR),
    "exif": (rotated("PNG"), COLOUR),
    "exif in a tiff": (rotated("TIFF"), COLOUR),
    "broken exif": (encoded(COLOUR, exif=b"Exif\0\0nonsense"), COLOUR),
    "grey": (encoded(GREY), GREY),
    "16-bit png": (encoded(GREY.astype(np.uint16) * 257), GREY),
    "16-bit tiff": (encoded(GREY.astype(np.uint16) * 257, "TIFF"), GREY),
    "float": (encoded(GREY.astype(np.float32) / 255, "TIFF"), GREY),
    "transparent": (encoded(np.zeros((6, 9, 4), np.uint8)), np.full_like(COLOUR, 255)),
}


@pytest.mark.parametrize("case", SAME)
def test_every_format_and_mode_gives_the_same_pixels(tmp_path, case):
    content, expected = SAME[case]
    assert np.array_equal(open_image(str(put(tmp_path / "image", content))), expected)


def test_a_cmyk_jpeg_is_not_inverted(tmp_path):
    content = encoded(Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK"), "JPEG", quality=100)
    assert open_image(str(put(tmp_path / "a.jpg", content))).getpixel((4, 4)) == pytest.approx(
        (200, 30, 90), abs=2
    )


@pytest.mark.parametrize("side", [10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    header = b"IHDR" + struct.pack(">II", side, side) + SAME["grey"][0][24:29]
    content = SAME["grey"][0][:12] + header + struct.pack(">I", zlib.crc32(header)) + SAME["grey"][0][33:]
    with pytest.raises(InputError, match=r"limit.*80,000,000"):
        open_image(str(put(tmp_path / "a.png", content)))


@pytest.mark.parametrize(
    ("size", "resized", "corner"), [((500, 375), (341, 256), (58, 16)), ((200, 333), (256, 426), (16, 101))]
)
def test_photographs_get_imagenets_resize_and_centre_crop(size, resized, corner):
    photo = Image.fromarray(pixels(1, size[1], size[0]))
    left, top = corner
    expected = photo.resize(resized, Image.Resampling.BILINEAR).crop((left, top, left + 224, top + 224))
    assert abs(fit(photo, (3, 224, 224)).transpose(1, 2, 0) - np.asarray(expected, int)).max() <= 1


def test_random_crops_keep_to_the_standard_areas_and_ratios():
    draws = np.random.default_rng(0)
    left, top, right, bottom = np.array([random_box(500, 375, draws) for _ in range(500)]).T
    area, ratio = (right - left) * (bottom - top) / (500 * 375), (right - left) / (bottom - top)
    assert min(left.min(), top.min()) >= 0 and right.max() <= 500 and bottom.max() <= 375
    assert 0.078 < area.min() < 0.1 and area.max() > 0.85
    assert 0.74 < ratio.min() < 0.78 and 1.3 < ratio.max() < 1.35
    assert random_box(1000, 3, draws) == (498, 0, 502, 3)


@pytest.mark.parametrize(
    "content",
    [
        encoded(COLOUR),
        npy(COLOUR),
        npy(COLOUR.transpose(2, 0, 1)[None] / 255),
        npz(x=COLOUR[None], y=[0]),
        npz(a=COLOUR),
    ],
    ids=range(5),
)
def test_inputs_for_prediction(tmp_path, content):
    x = read_inputs(put(tmp_path / "file", content), (3, 6, 9))
    torch.testing.assert_close(x, torch.tensor(COLOUR).permute(2, 0, 1)[None] / 255)


def read_inputs(path, shape, options=None):
    axes = dict.fromkeys(("axes", "given", "taken"), "TCHW"[-len(shape) :])
    return unlabelled.read_inputs(path, InputSpec(shape=shape, **axes, range=(0, 1), units="pixels"), options)


def test_inputs_are_fitted_to_the_model_or_refused(tmp_path):
    image, recording = (
        put(tmp_path / "a.png", encoded(COLOUR)),
        put(tmp_path / "a.bin", nmnist(random_events(0))),
    )
    assert read_inputs(image, (1, 4, 4)).shape == (1, 1, 4, 4)
    assert read_inputs(recording, (5, 2, 34, 34)).sum() == 200
    assert read_inputs(recording, (5, 2, 8, 8), DataOptions(size=8)).sum() == 200
    for path, shape, cause in [
        (image, (5, 2, 34, 34), "is an image"),
        (recording, (1, 34, 34), "is an event recording"),
        (recording, (5, 2, 8, 8), "outside the 8×8 sensor"),
        (put(tmp_path / "a.npy", npy(COLOUR)), (3, 4, 4), "the model takes"),
        (tmp_path / "absent.png", (3, 4, 4), "Cannot read"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_inputs(path, shape)
