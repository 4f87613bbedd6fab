import os
import subprocess
import sys

import pytest
import torch
from PIL import Image

from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.data.storage import workers
from spikeproof.data.storage.workers import decode_chunks
from spikeproof.data.unlabelled import read_inputs
from spikeproof.errors import InputError
from tests.data.writers import encoded, image_files, pixels, put, put_all


@pytest.fixture
def photos(tmp_path):
    pictures = (Image.fromarray(pixels(n)).resize((300 + n, 260)) for n in range(12))
    return put_all(
        tmp_path / "photos", {name: encoded(next(pictures), "JPEG") for name in image_files(each=3)}
    )


def test_photographs_stream_at_224_as_prediction_reads_them(photos):
    data = load(photos, DataOptions(workers=2))
    assert (data.shape, data.test.streamed) == ((3, 224, 224), True)
    (x, y), (last, _) = data.test.batches([[5, 0, 3], [1]])
    assert y.tolist() == [1, 0, 1]
    assert torch.equal(torch.cat([x, last]), data.test.take([5, 0, 3, 1]))
    assert torch.equal(x[:1], read_inputs(photos / "test/dog/2.png", data.spec))
    assert not load(photos, DataOptions(size=32)).test.streamed


def test_a_random_crop_depends_on_the_seed_and_the_image_alone(photos):
    alone, pooled = (load(photos, DataOptions(workers=count)).train for count in (0, 1))
    ((one, _),) = alone.subset([4, 2]).batches([[1]], augment_seed=7)
    ((several, _),) = pooled.batches([[0, 1, 2]], augment_seed=7)
    ((other, _),) = alone.batches([[2]], augment_seed=8)
    assert torch.equal(one[0], several[2])
    assert not torch.equal(one, other)


def test_a_damaged_photograph_is_named_when_read_or_skipped_beforehand(photos, monkeypatch):
    monkeypatch.setattr("spikeproof.data.readers.images.IMAGES_TO_JUDGE_BY", 1)
    put(photos / "test/cat/1.png", (photos / "test/cat/1.png").read_bytes()[:2000])
    with pytest.raises(InputError, match=r"test/cat/1\.png is truncated"):
        list(load(photos, DataOptions(workers=1)).test.batches([[0, 1]]))
    data = load(photos, DataOptions(skip_bad=True))
    assert (len(data.skipped), data.test.labels.tolist()) == (1, [0, 0, 1, 1, 1])
    assert torch.equal(data.test.take([1]), read_inputs(photos / "test/cat/2.png", data.spec))


def test_workers_read_a_bounded_way_ahead_and_end_with_their_consumer():
    jobs = iter(["__import__('os').getpid()"] * 100)
    results = workers.ordered_map(eval, jobs, workers=1)
    process = next(results)
    assert len(list(jobs)) == 97
    results.close()
    with pytest.raises(ProcessLookupError):
        os.getpgid(process)


def test_a_crash_is_traced_to_its_sample():
    ((first, crashed, last),) = decode_chunks(eval, [["1", "__import__('os')._exit(9)", "3"]], workers=1)
    assert (first, last) == (1, 3)
    assert "_exit(9) is truncated or corrupt (its decoder died on it)" in str(crashed)


def test_jobs_around_a_crash_keep_their_results():
    chunks = [["1"], ["__import__('os')._exit(9)"], ["3"], ["4"]]
    (one,), (crashed,), *rest = decode_chunks(eval, chunks, workers=2)
    assert (one, type(crashed), rest) == (1, InputError, [[3], [4]])


def test_workers_neither_run_the_users_script_again_nor_import_torch(tmp_path):
    task = "[__import__('spikeproof.data.' + n) for n in ('formats.recordings', 'formats.images', 'events')]"
    script = f"""
from spikeproof.data.storage.workers import ordered_map
print(*ordered_map(eval, ["{task} and 'torch' in __import__('sys').modules"], 1))
"""
    done = subprocess.run(
        [sys.executable, put(tmp_path / "unguarded.py", script)], capture_output=True, text=True
    )
    assert done.stdout == "False\n"
