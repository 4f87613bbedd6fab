import os
import subprocess
import sys

import numba
import pytest
import torch

from spikeproof.nn import LIF
from spikeproof.nn.kernels import compiling, cpu, sweeps, threads
from tests.nn.comparing import noise
from tests.nn.test_blocks import block, everything, sequence


@pytest.fixture
def thread_count():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("openmp", [True, False])
def test_results_do_not_depend_on_the_threads(thread_count, monkeypatch, openmp):
    model, x = block(2), sequence(samples=60, height=31, width=32)
    model.conv = torch.nn.Identity()
    thread_count(1)
    expected = everything(model, x)
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    thread_count(3)
    torch.testing.assert_close(everything(model, x), expected, rtol=0, atol=0)
    assert torch.get_num_threads() == 3


@pytest.mark.skipif(sys.platform != "linux", reason="PyTorch's OpenMP runtime differs elsewhere")
def test_pytorchs_own_threads_are_found():
    assert threads._openmp_parallel() is not None


def test_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(_):
        raise PermissionError("read-only")

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    monkeypatch.setattr(compiling, "compiled", compiling.compiled.__wrapped__)
    out = torch.ones(3, 2)
    cpu.add_affine(out, torch.ones(3, 2), torch.tensor([2.0, 3.0]), torch.tensor([0.5, 0.0]))
    assert out.tolist() == [[3.5, 4.0]] * 3


LATER_PROCESS = """
import sys, torch
from spikeproof.nn import LIF
from spikeproof.nn.kernels import compiling, cpu, sweeps

torch.set_num_threads(2)
currents = torch.ones(2, 100_000)
assert LIF()(currents).all() and torch.get_num_threads() == 2
assert compiling.compiled(sweeps.forward, cpu._JOB_TYPES[torch.float32]).cache_hits == 1
assert "torch._dynamo" not in sys.modules
loader = torch.utils.data.DataLoader(
    [currents], None, num_workers=1, collate_fn=LIF(), multiprocessing_context="fork", timeout=60
)
assert next(iter(loader)).all()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_later_process_finds_the_cache_and_may_fork():
    LIF()(noise(2, 3))
    subprocess.run([sys.executable, "-c", LATER_PROCESS], check=True, timeout=300)


def test_stores_stay_inside_the_tensor():
    guarded = torch.full((200,), 7.0)
    cpu._launch(
        sweeps.add_affine, torch.ones(1, 35), out=guarded[80:], **cpu._affine(guarded, *torch.ones(2, 5))
    )
    assert guarded.tolist() == [7] * 80 + [9] * 35 + [7] * 85
