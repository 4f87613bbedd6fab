import json
import os
import sys
from dataclasses import dataclass

import pytest

# `make test` runs one worker per core; threads on top of that would only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# All but tests/gpu are written for the CPU. `make test-gpu` shows that folder the GPU.
if not os.environ.get("SPIKEPROOF_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the bytecode of what the tests import. Without it, each process that they start compiles PyTorch anew."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, False
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = before


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests, and the processes that they start, never see the user's data or cache, and download nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPIKEPROOF_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SPIKEPROOF_OFFLINE", "1")
        patch.delenv("SPIKEPROOF_DATA", raising=False)
        yield


@pytest.fixture
def blank_pages(monkeypatch):
    """Report pages are written with nothing on them, since drawing one takes longer than a small audit."""
    from spikeproof.reporting.audits import page

    monkeypatch.setattr(page, "_document", lambda *_, **__: page.Document("", "", []))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: `cli("list", "--json").json`."""
    from spikeproof.cli.app import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return run
