import hashlib

import numpy as np

from spikeproof.data.named import downloads

FILE = np.random.default_rng(0).bytes(1000)


def test_a_download_outlasts_passing_faults(mirror, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "RETRIES", 3)
    monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
    mirror.replies["a.gz"] = [(503, b"", 0), (200, FILE[:990], 1000), (200, b"other", 5), (200, FILE, 1000)]
    downloads.fetch(downloads.Remote("a.gz", "unused", hashlib.md5(FILE).hexdigest()), tmp_path)
    assert (tmp_path / "a.gz").read_bytes() == FILE
    assert {path.name for path in tmp_path.iterdir()} <= {"a.gz", ".lock"}
