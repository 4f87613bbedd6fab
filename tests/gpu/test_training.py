import pytest
import torch

import spikeproof
from spikeproof.training import captured, loop
from tests.training import tiny
from tests.training.cases import CASES, settings_of


@pytest.mark.parametrize("case", CASES)
def test_every_model_and_defense_resumes_bit_for_bit_and_can_be_audited(case, tmp_path):
    settings = settings_of(case)
    run = tiny.train(tmp_path / "whole", "cuda", **settings)
    with tiny.killed_at(5):
        tiny.train(tmp_path / "killed", "cuda", **settings)
    assert tiny.weights(tiny.train(tmp_path / "killed", "cuda", **settings)) == tiny.weights(run)
    x, y = settings["data"]["x_test"], settings["data"]["y_test"]
    result = spikeproof.audit(spikeproof.load(run).cuda(), x, y, eps=0.1, attacks="fgsm")
    assert result.randomized or result.robust.accuracy <= result.clean.accuracy


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"defense": "stod,at", "at": {"steps": 2, "warmup": 0.3, "surrogate": "assg"}, "nesterov": True},
        {"model": "convnet", "defense": "at,rounding,ema"},
        {"model": "convnet", "defense": "trades", "optimizer": "adamw", "precision": "bfloat16"},
        {"model": "convnet", "defense": "at", "at": {"latent": 0.1}, "muon_rate": 0.01},
        {"model": "spiking-compact", "defense": "ibp", "ibp": {"rates": 0.5, "l1": 1e-4}},
    ],
)
def test_a_replayed_run_equals_a_launched_one(settings, tmp_path, monkeypatch):
    replays, real = [], captured._Captured.__call__
    monkeypatch.setattr(
        captured._Captured, "__call__", lambda *arguments: replays.append(1) or real(*arguments)
    )
    replayed = tiny.train(tmp_path / "replayed", "cuda", epochs=4, cuda_graph=True, **settings)
    assert len(replays) >= 3
    launched = tiny.train(tmp_path / "launched", "cuda", epochs=4, cuda_graph=False, **settings)
    assert tiny.weights(replayed) == tiny.weights(launched)
    assert [line.loss for line in replayed.metrics] == [line.loss for line in launched.metrics]


@pytest.mark.parametrize("defense", ["none", "at", "stod,at", "ctrw,at", "ibp"])
def test_a_step_never_waits_for_the_device(defense, tmp_path, monkeypatch):
    real, watched = loop.Loop._step, []

    def step(self, x, y, epoch, *rest):
        assert x.is_cuda
        watched.append(epoch == 3)
        torch.cuda.set_sync_debug_mode("error" if watched[-1] else "default")
        try:
            return real(self, x, y, epoch, *rest)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop.Loop, "_step", step)
    tiny.train(tmp_path, "cuda", epochs=3, defense=defense, augment={"crop": 1, "flip": True, "cutout": 2})
    assert any(watched)
