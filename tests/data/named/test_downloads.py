import hashlib

import numpy as np
import pytest

from spikeproof.data.named.downloads import Remote, fetch
from spikeproof.errors import InputError

FILE = np.random.default_rng(0).bytes(1000)
REMOTE = Remote("a.gz", "unused", hashlib.md5(FILE).hexdigest())
BUSY = (503, b"", 0)


def resumable(most=1000):
    return 206, FILE, most


@pytest.mark.parametrize(
    ("replies", "sent"),
    [
        ([BUSY, (429, b"", 0), resumable()], 1000),
        ([resumable(990), BUSY, resumable()], 1000),
        ([resumable(100)] * 10, 1000),
        ([(200, FILE[:990], 1000), (200, FILE, 1000)], 1990),
    ],
    ids=["busy", "cut at 99%", "cut again and again", "a server that cannot resume"],
)
def test_a_download_outlasts_passing_faults_and_fetches_only_the_rest(mirror, tmp_path, replies, sent):
    mirror.replies["a.gz"] = list(replies)
    assert fetch(REMOTE, tmp_path).read_bytes() == FILE
    assert (len(mirror.asked), mirror.sent) == (len(replies), sent)
    assert {path.name for path in tmp_path.iterdir()} <= {"a.gz", ".lock"}


def test_the_next_command_goes_on_where_a_failed_one_stopped(mirror, tmp_path):
    mirror.replies["a.gz"] = [resumable(990), *[BUSY] * 5, resumable()]
    with pytest.raises(InputError, match=r"503.*first 990 bytes are kept"):
        fetch(REMOTE, tmp_path)
    assert not (tmp_path / "a.gz").exists()
    assert (fetch(REMOTE, tmp_path).read_bytes(), mirror.sent) == (FILE, 1000)


@pytest.mark.parametrize("kept", [FILE, b"wrong", bytes(2000)], ids=["whole", "wrong", "too long"])
def test_whatever_was_kept_the_right_file_comes_out(mirror, tmp_path, kept):
    (tmp_path / f".{REMOTE.md5}.download").write_bytes(kept)
    mirror.replies["a.gz"] = resumable()
    assert fetch(REMOTE, tmp_path).read_bytes() == FILE
