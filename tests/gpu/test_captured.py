import pytest
import torch

import spikeproof
from spikeproof.attacks.target import Access
from spikeproof.auditing.running import captured
from spikeproof.devices import repeatable_convolutions
from spikeproof.models.classifier import Normalize
from tests.attacks import bench
from tests.auditing import capturing
from tests.training import tiny
from tests.training.cases import CASES, settings_of


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    counted, real = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(captured, "LAUNCHES_BEFORE_CAPTURE", 1)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counted.append(1) or real(graph))
    with repeatable_convolutions(full_precision=True):
        yield counted


@pytest.mark.parametrize("room", [100, 8])
@pytest.mark.parametrize("case", capturing.CASES)
def test_replayed_passes_have_the_bits_of_launched_ones(case, room, replays):
    make, access = capturing.CASES[case]
    found, adapter = capturing.walk(model := make().cuda(), [access], room)
    assert replays and not adapter.notes
    torch.testing.assert_close(found, capturing.walk(model, [access], room=0)[0], rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_every_model_and_defense_can_be_captured(case, tmp_path, replays):
    settings = settings_of(case)
    model, x = spikeproof.load(tiny.train(tmp_path, "cuda", **settings)).cuda(), settings["data"]["x_test"]
    result = spikeproof.audit(model, x, bench.labels(model, x.cuda()).cpu(), eps=0.01, attacks="pgd7")
    assert replays and not any(note.startswith(captured.FALLBACK) for note in result.notes)


def test_the_device_goes_on_working_after_a_capture_has_failed(monkeypatch):
    real = Normalize.forward
    monkeypatch.setattr(Normalize, "forward", lambda self, x: real(self, x) * (x.max().item() < 2))
    _, adapter = capturing.walk(bench.spiking().cuda(), [Access()], room=100)
    assert [note.startswith(captured.FALLBACK) for note in adapter.notes] == [True]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(100, device="cuda").std() > 0


def test_an_audit_fills_the_device_and_gives_its_memory_back(replays):
    model, x = bench.spiking().cuda(), bench.inputs(count=600)
    y, held = bench.labels(model, x.cuda()).cpu(), []
    for _ in range(2):
        assert spikeproof.audit(model, x, y, eps=0.003, attacks="sa-pgd").batch_size == 512
        torch._C._cuda_clearCublasWorkspaces()  # PyTorch 2.11 keeps one for each stream.
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert replays and held[1] <= held[0]
