import struct
import tarfile

import pytest

from spikeproof.data.sources import load
from spikeproof.data.storage.cache import cache_folder
from spikeproof.errors import InputError
from tests.data.writers import image_files, put, tarred, zipped

FILES = image_files()


def unpacked_files():
    return [path for path in (cache_folder() / "unpacked").rglob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize(
    "name", ["../out.png", "a/../../out.png", "..\\out.png", "{}/out.png", "C:\\out.png"]
)
def test_no_member_lands_outside(tmp_path, pack, name):
    with pytest.raises(InputError, match="points outside"):
        load(put(tmp_path / "a", pack({**FILES, name.format(tmp_path): b"x"})))
    assert not unpacked_files()
    assert not (tmp_path / "out.png").exists()


def test_a_link_is_followed_if_it_stays_inside_and_refused_if_not(tmp_path):
    inside = load(put(tmp_path / "a", tarred(FILES, links=[("test/dog/2.png", "../../train/dog/0.png")])))
    assert inside.test.take([4]).equal(inside.train.take([2]))
    with pytest.raises(InputError, match="points outside"):
        load(put(tmp_path / "b", tarred({"door/out.png": b"x"}, links=[("door", str(tmp_path))])))
    assert not (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    "content",
    [
        tarred(FILES)[:3072],
        tarred(FILES)[:3200],
        tarred(FILES, "gz")[:-6],
        tarred(FILES, "xz")[:900],
        zipped(FILES)[:-30],
        b"",
    ],
    ids=["between members", "within a header", "gzip trailer", "xz", "zip", "empty"],
)
def test_a_cut_archive_is_named_and_leaves_nothing(tmp_path, content):
    with pytest.raises(InputError, match=r"cut\.tar is truncated"):
        load(put(tmp_path / "cut.tar", content))
    assert not unpacked_files()


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_tar_member_is_refused_from_its_header(tmp_path, kind):
    member = tarfile.TarInfo("train/cat/0.png")
    member.size, member.type = 2**32, kind
    with pytest.raises(InputError, match="declares 4,294,967,296 bytes"):
        load(put(tmp_path / "a.tar", member.tobuf() + bytes(1024)))


def test_a_zip_bomb_is_refused_from_its_directory(tmp_path):
    content = bytearray(zipped(FILES))
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, 2**31)
    with pytest.raises(InputError, match="when unpacked, and the limit is"):
        load(put(tmp_path / "a.zip", content))


def test_archives_within_archives_have_an_end(tmp_path):
    content = zipped(FILES)
    for _ in range(3):
        content = zipped({"inner.zip": content})
    with pytest.raises(InputError, match="more than 3 deep"):
        load(put(tmp_path / "a.zip", content))
