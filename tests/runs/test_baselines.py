"""A run that is kept as a baseline serves on a machine that has neither its data nor the runs before it."""

import numpy as np
import pytest
import torch

import spikeproof
from benchmarks import results
from benchmarks.baselines.store import identity, store, stored
from spikeproof.graph.nir.network import load_nir
from spikeproof.opening import NO_FLAGS, open_target
from spikeproof.records.settings import flattened
from spikeproof.records.text import read_toml
from spikeproof.runs.recipe import RECIPES
from spikeproof.runs.run import Run
from tests.training import tiny

COMMITTED = sorted(path.stem for path in (results.FOLDER / "baselines").glob("*.json"))


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    np.savez(data := tmp_path / "garments.npz", **tiny.images())
    store(tiny.train(tmp_path / "robust", recipe="robust", data=data, epochs=0, twin={"epochs": 2}).folder)
    monkeypatch.chdir(results.FOLDER)
    return Run(results.FOLDER / "runs/robust")


def test_it_is_the_same_network_without_any_path(kept, tmp_path):
    x, record = tiny.images()["x_test"], results.read("baselines/robust")
    trained = spikeproof.load(tmp_path / "robust")
    torch.testing.assert_close(kept.load().state_dict(), trained.state_dict(), rtol=2**-11, atol=2**-25)
    assert torch.equal(kept.load()(x).argmax(1), trained(x).argmax(1))
    assert record["training"]["epochs"] == 2
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in kept.folder.iterdir())


def test_an_audit_asks_for_its_data(kept, tmp_path, cli):
    audit = "audit", kept.folder, "--attacks", "fgsm"
    assert "garments.npz, which does not exist here. Give the test data with --data" in " ".join(
        cli(*audit).err.split()
    )
    assert cli(*audit, "--data", tmp_path / "garments.npz", "--json").json["samples"] == 6


def test_a_kept_run_is_not_replaced(kept, tmp_path):
    with pytest.raises(SystemExit, match="exists"):
        store(tmp_path / "robust")


@pytest.mark.parametrize("bits", [8, None])
def test_a_run_is_kept_as_its_export(tmp_path, monkeypatch, bits):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "results")
    np.savez(data := tmp_path / "garments.npz", **tiny.images())
    run = tiny.train(tmp_path / "certified", recipe="certified", data=data, epochs=1, bits=bits)
    store(run.folder, as_nir=True)
    assert results.read("baselines/certified")["bits"] == bits
    x = tiny.images()["x_test"]
    assert torch.equal(
        load_nir(stored("certified"))(x).argmax(1),
        spikeproof.load(tmp_path / "certified")(x).argmax(1),
    )


@pytest.mark.parametrize("name", COMMITTED)
def test_a_committed_run_is_the_one_that_was_measured(name):
    record = results.read(f"baselines/{name}")
    found = identity(stored(name), record["shape"])
    assert found["weights"] == record["weights"]
    # Another processor may round a sum otherwise, and so flip a few spikes.
    assert found["logits_on_noise"] == pytest.approx(record["logits_on_noise"], abs=0.2)


@pytest.mark.parametrize("name", [name for name in COMMITTED if stored(name).is_dir()])
def test_a_committed_run_has_its_recipe_and_starts_another_run(name, tmp_path):
    run, written = Run(stored(name)), flattened(read_toml(RECIPES[name]))
    keys = run.recipe.deciding_keys()
    assert [key for key in written if written[key] != keys.get(key)] == ["data"]
    x, y = torch.rand(40, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 10
    data = {"x_train": x[:30], "y_train": y[:30], "x_test": x[30:], "y_test": y[30:]}
    started = spikeproof.train(tmp_path, data=data, model=run.recipe.model, init=run.folder, epochs=0)
    assert torch.equal(started.load()(x[:2]), run.load()(x[:2]))


def test_a_converted_run_is_not_called_undefended():
    assert (
        open_target(stored("cifar10-robust"), None, NO_FLAGS, {}, ()).label
        == "spiking-vgg7, from cifar10-twin"
    )


def test_the_committed_runs_stay_under_20_megabytes():
    sizes = [path.stat().st_size for path in (results.FOLDER / "runs").rglob("*") if path.is_file()]
    assert 0 < sum(sizes) < 20_000_000
