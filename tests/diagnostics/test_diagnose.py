import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import spikeproof
from spikeproof.data import sources
from spikeproof.diagnostics.measure import measure_all
from spikeproof.diagnostics.subset import Subset
from spikeproof.errors import InputError
from spikeproof.nn.backend import reference_kernels
from spikeproof.records.diagnosis import StepViews, read_diagnosis
from spikeproof.reporting.diagnosis.page import write_page

STORED = Path(__file__).parent / "stored"
CPU = torch.device("cpu")


def arrays(shape):
    x = np.random.default_rng(0).integers(0, 3 if len(shape) == 4 else 256, (24, *shape), dtype=np.uint8)
    return {"x_train": x, "y_train": np.arange(24) % 2, "x_test": x[:6], "y_test": np.arange(6) // 3}


def trained(folder, shape, **recipe):
    np.savez(folder / "data.npz", **arrays(shape))
    with reference_kernels():
        settings = {"epochs": 1, "width": 0.125, "batch_size": 4, "gtc_batches": 1, **recipe}
        return spikeproof.train(folder / "run", data=str(folder / "data.npz"), **settings).folder


@pytest.fixture(scope="module")
def relu_run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("relu"), (1, 8, 8), model="convnet")


def test_a_randomized_spiking_run_on_events_gets_every_part(tmp_path, cli):
    run = trained(tmp_path, (2, 2, 8, 8), defense="stod,ctrw")
    with reference_kernels():
        printed = cli("diagnose", run, "--curvature-samples", 1, "--json").json
    folder = Path(printed.pop("folder"))
    assert folder == run / "diagnosis" and printed == json.loads((folder / "diagnosis.json").read_text())
    found = read_diagnosis(folder)
    assert (found.format, found.subject.samples, found.collinearity.batch_size, found.notes) == (1, 6, 4, [])
    assert found.collinearity.in_train_mode != pytest.approx(found.collinearity.by_logits.gtc)
    assert found.kernels[0].orthogonality_error < 1e-5 and len(found.firing) == 3
    assert found.curvature.samples[0].weights.gauss_newton <= found.curvature.samples[0].eq24
    assert found.randomness.weights[0].floor == pytest.approx(2 / 3)
    page = (folder / "diagnosis.html").read_text(encoding="utf-8")
    for expected in (
        "By spikes",
        "Into the first layer",
        "Eq. 44",
        "Eq. 47",
        "0.9 pJ",
        "σ between its bounds",
    ):
        assert expected in page


def test_a_relu_run_has_no_time_and_the_same_command_gives_the_same_figures(relu_run, tmp_path, cli):
    first, second = (
        cli("diagnose", relu_run, "--out", tmp_path, "--samples", 2, "--json").json for _ in "12"
    )
    assert {**first, "seconds": 0} == {**second, "seconds": 0}
    assert (first["collinearity"], first["randomness"], first["kernels"]) == (None, None, [])
    # A ReLU network is piecewise linear in its input, so that Hessian is its Gauss-Newton part.
    for sample in first["curvature"]["samples"]:
        assert sample["input"]["hessian"] == pytest.approx(sample["input"]["gauss_newton"], rel=1e-3)


def test_nothing_else_is_overwritten(relu_run, tmp_path, cli):
    command = ("diagnose", relu_run, "--out", tmp_path, "--curvature-samples", 0)
    (tmp_path / "diagnosis.html").write_text("mine")
    assert all("already holds a file" in cli(*command, *flag).err for flag in ((), ["--overwrite"]))
    assert (tmp_path / "diagnosis.html").read_text() == "mine"
    (tmp_path / "diagnosis.html").unlink()
    assert "Energy per sample" in cli(*command).out
    refused = cli(*command, "--seed", 1)
    assert refused.status == 2 and "differs in seed" in refused.err
    assert read_diagnosis(tmp_path).subject.seed == 0


def test_bad_input_is_explained_and_leaves_no_folder(relu_run, tmp_path, cli):
    np.savez(tmp_path / "large.npz", **arrays((1, 16, 16)))
    for arguments, message in [
        ([tmp_path], "neither a run folder"),
        ([relu_run, "--data", tmp_path / "large.npz"], "was trained on [1, 8, 8]"),
        ([relu_run, "--set", "widht=2"], "Did you mean 'width'"),
    ]:
        outcome = cli("diagnose", *arguments, "--out", tmp_path / "out")
        assert outcome.status == 2 and message in outcome.err and not (tmp_path / "out").exists()


def test_a_diagnosis_of_the_first_format_still_reads_and_draws(tmp_path):
    stored = read_diagnosis(STORED)
    write_page(stored, StepViews(**np.load(STORED / "steps.npz")), tmp_path)
    assert f"GTC {stored.collinearity.by_logits.gtc:.2f}" in (tmp_path / "diagnosis.html").read_text("utf-8")


def diagnosed(model):
    samples = Subset.choose(sources.load(arrays((1, 8, 8))).test, 4, 0, 4, CPU)
    return measure_all(model, samples, read_diagnosis(STORED).subject)[0]


class WithoutSecondDerivative(nn.Module):
    def forward(self, x):
        return torch.cdist(x, x.new_ones(2, x.shape[1]), p=1)


def test_a_users_model_is_left_as_it_was_and_loses_only_what_it_cannot_give():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3), nn.BatchNorm1d(3), WithoutSecondDerivative())
    state, generator = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    found = diagnosed(model)
    assert found.curvature is None and "second derivatives" in found.notes[0]
    assert found.operations.macs == 64 * 3
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)


class Thresholded(nn.Module):
    """Spiking, but with no `step_logits` and no gradient in its input."""

    def __init__(self):
        super().__init__()
        self.neuron, self.head = spikeproof.nn.LIF(), nn.Linear(64, 2)

    def forward(self, x):
        return self.head(self.neuron((x.flatten(1) > 0.5).float().expand(3, -1, -1))).mean(0)


def test_a_spiking_model_without_step_logits_or_an_input_gradient():
    found = diagnosed(Thresholded())
    assert found.collinearity is None and len(found.notes) == 1 and "step_logits" in found.notes[0]
    assert found.curvature.samples[0].input.hessian == 0 and len(found.firing[0].rates) == 3


def test_a_users_code_runs_only_when_it_is_passed_again(tmp_path, cli):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "def build(shape, classes):\n"
        "    print('building')\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))\n"
    )
    reference = f"{tmp_path / 'mine.py'}:build"
    run = trained(tmp_path, (1, 8, 8), model=reference)
    assert "--code" in cli("diagnose", run).err
    assert cli("diagnose", run, "--code", reference, "--json").json["operations"]["macs"] == 64 * 2


def test_logits_that_are_not_finite_are_refused():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].bias.data[0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        diagnosed(model)
