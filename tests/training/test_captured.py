"""When a step is replayed, on a stand-in for the graph. tests/gpu has the real one."""

from types import SimpleNamespace

import pytest
import torch

from spikeproof.defenses.at import AdversarialTraining
from spikeproof.training import captured, update
from tests.devices import capture
from tests.training import tiny


def test_only_whole_batches_are_replayed_and_only_after_two_of_their_phase_were_launched(monkeypatch):
    monkeypatch.setattr(captured, "_has_room", lambda _: True)
    capture.install(monkeypatch)
    monkeypatch.setattr(captured, "_Captured", lambda *_: lambda _: "replayed")
    steps, runner = (
        (SimpleNamespace(x=torch.ones(n), y=torch.ones(n)) for n in (8, 3, 8, 8, 3, 8)),
        captured.CapturedSteps(8),
    )
    assert [runner(lambda _: "launched", step, "a") == "replayed" for step in steps] == [0, 0, 0, 1, 0, 1]
    whole = SimpleNamespace(x=torch.ones(8), y=torch.ones(8))
    assert [runner(lambda _: "launched", whole, "b") == "replayed" for _ in range(3)] == [0, 0, 1]


@pytest.mark.parametrize(("progress", "steady"), [(0.19, False), (0.2, True)])
def test_a_growing_eps_is_not_replayed(progress, steady):
    step = SimpleNamespace(x=SimpleNamespace(is_cuda=True), progress=progress)
    assert (captured.phase_of(step, [AdversarialTraining(warmup=0.2)]) is not None) == steady


@pytest.mark.parametrize(
    ("settings", "replayable"),
    [
        ({"defense": "stod,at"}, True),
        ({"defense": "at,rounding,ema", "model": "convnet"}, True),
        ({"defense": "at", "model": "convnet", "at": {"latent": 0.1}}, True),
        ({"defense": "ctrw,at"}, False),
        ({"defense": "hire"}, False),
        ({"encoder": "rate"}, False),
        ({"accumulate": 2}, False),
    ],
)
def test_the_replayable_path_trains_to_the_same_bits(settings, replayable, tmp_path, monkeypatch):
    settings = {**settings, "batch_size": 7}
    expected, graphs = tiny.weights(tiny.train(tmp_path / "plain", **settings)), capture.install(monkeypatch)
    monkeypatch.setattr(update, "phase_of", lambda step, _: step.progress >= 0.2 or None)
    monkeypatch.setattr(captured, "_has_room", lambda _: True)
    assert tiny.weights(tiny.train(tmp_path / "replayed", cuda_graph=True, **settings)) == expected
    assert [graph.replays > 1 for graph in graphs] == [True] * replayable


def test_a_failed_capture_costs_only_time(tmp_path, monkeypatch):
    settings = {"defense": "at", "batch_size": 7}
    expected, graphs = tiny.weights(tiny.train(tmp_path / "plain", **settings)), capture.install(monkeypatch)
    monkeypatch.setattr(update, "phase_of", lambda *_: True)
    monkeypatch.setattr(captured, "_has_room", lambda _: True)
    # It fails late, in the backward pass.
    monkeypatch.setattr(capture, "waits", lambda operator, _: "convolution_backward" in str(operator))
    assert tiny.weights(tiny.train(tmp_path / "failed", cuda_graph=True, **settings)) == expected
    assert [(graph.replays, graph.calls) for graph in graphs] == [(0, None)]
