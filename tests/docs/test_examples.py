"""The manual's examples, as they are written but for their size."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import spikeproof
from spikeproof.data.options import DataOptions
from spikeproof.data.sources import load
from spikeproof.seeds import global_seed
from tests.auditing.toys import exactly_robust, linear
from tests.docs.examples import SMALLER, commands, examples, run_commands, run_python
from tests.reporting.audits import make_audit, make_run
from tests.training import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Clean accuracy is no better than chance")


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setattr(spikeproof, "train", partial(spikeproof.train, width=0.0625, train_samples=20))


@pytest.mark.parametrize(
    ("page", "block", "written"),
    [
        ("../README.md", 1, "certified.nir"),
        ("getting-started.md", None, "audits/first/report.html"),
        ("guides/robust-recipe.md", None, "runs/fast/model.safetensors"),
        ("guides/data.md", None, "sheet.png"),
        ("methods/stod.md", None, "runs/stod/model.safetensors"),
        ("methods/ctrw.md", None, "runs/ctrw/diagnosis/diagnosis.html"),
        ("reference/defenses.md", None, "runs/pni/model.safetensors"),
    ],
)
def test_commands_run(page, block, written, cli):
    run_commands(page, cli, block)
    assert Path(written).is_file()


def test_the_readmes_python(monkeypatch):
    monkeypatch.setattr(spikeproof, "train", partial(spikeproof.train, width=0.25, train_samples=600))
    monkeypatch.setattr(spikeproof, "audit", partial(spikeproof.audit, samples=2))
    assert run_python("../README.md")["result"].samples == 2


def test_python_that_stands_alone():
    assert run_python("reference/models.md")["per_step"].shape == (4, 2, 10)
    assert run_python("methods/ctrw.md")["layer"].deviation.ne(1).any()
    assert run_python("methods/neurons.md")["gradient"].any()
    assert run_python("guides/data.md")["run"].finished


def test_training_predicting_and_diagnosing(cli, narrow):
    Image.new("RGB", (60, 40), "navy").save("shirt.png")
    assert run_commands("guides/training.md", cli).out.startswith("shirt.png")
    assert run_commands("guides/diagnose.md", cli).json["collinearity"]
    names = run_python("guides/training.md")
    assert names["run"].recipe.defense_settings["at"]["steps"] == 3 and not names["model"].training


def test_the_recipe_trains(cli):
    Path("recipe.toml").write_text(examples("guides/training.md", "toml")[0])
    np.savez("small.npz", **tiny.images(32, count=6))
    outcome = cli("train", "recipe.toml", "--data", "small.npz", *SMALLER["train"].split(), "--out", "run")
    assert outcome.status == 0, outcome.err
    assert 'model = "spiking-vgg11"' in Path("run/recipe.toml").read_text()


def test_an_audit_in_python():
    with global_seed(0):
        run_python("guides/audit.md", 0)
    assert Path("audits/example/report.html").is_file()


def test_the_example_attack_is_exact_on_a_linear_model():
    Path("mine.py").write_text(examples("guides/audit.md", "python")[1])
    model, x, y = linear(2)
    result = spikeproof.audit(model, x, y, eps=0.03, attacks=["mine.py:attack(steps=8)"])
    assert result.robust.accuracy == int(exactly_robust(model, x, y, 0.03).sum()) / len(y)


@pytest.mark.parametrize(("line", "norm", "eps", "count"), [(0, "linf", 0.1, 4), (1, "l0", 2, 2)])
def test_the_named_attacks_run(line, norm, eps, count):
    attacks = commands("guides/audit.md", 1)[line][-1].replace("500", "5")
    model = spikeproof.build("spiking-convnet", shape=(2, 2, 8, 8), classes=4, width=0.0625)
    x = torch.ones(1, 2, 2, 8, 8)
    # A sample that is wrong from the start costs no attack a step.
    wrong = (model.eval()(x).argmax(1) + 1) % 4
    result = spikeproof.audit(model, x, wrong, eps, norm=norm, attacks=attacks)
    assert sum(attack.role == "named" for attack in result.attacks) == count


def test_noise_and_faults(cli):
    smaller = {"train": SMALLER["train"], "stress": "--samples 2"}
    with pytest.raises(AssertionError):  # Two samples cannot meet the page's requirement.
        run_commands("guides/stress.md", cli, smaller=smaller)
    assert cli(*commands("guides/stress.md")[-1][1:]).status == 0
    assert Path("stress/ci/stress.json").is_file() and Path("noise.pdf").is_file()


def test_reports(cli):
    make_run(Path("runs/a"))
    for name in ("plain", "stod"):
        for folder in (f"audits/{name}", f"{name}0", f"{name}1"):
            make_audit(Path(folder))
    run_commands("guides/reports.md", cli)
    assert "STOD & 80.0" in Path("table.tex").read_text()


def test_raw_recordings_go_through_stod_training_to_an_audit(cli):
    run_commands("guides/events.md", cli, smaller={})
    data, audit = load("recordings", DataOptions(frames=2)), Path("audits/events/audit.json").read_text()
    assert json.loads(audit)["samples"] == 10
    assert "recordings (simulated events)" in audit and data.split_hash in audit
    with np.load("audits/events/adversarial.npz") as found:
        change = torch.tensor(found["x"]) - data.test.take(found["index"].tolist())
        assert found["x"].max() > 2 and found["x"].min() >= 0
    assert change.abs().max() <= 0.25 + 1e-6


def test_a_method_of_ones_own(cli):
    smaller = SMALLER | {"train": "--set train_samples=40"}
    assert "SpikingMLP" in run_commands("guides/your-own-method.md", cli, smaller=smaller).out


def test_a_study_of_ones_own(cli):
    Path("page.toml").write_text(examples("guides/studies.md", "toml")[0])
    Path("smaller.toml").write_text(
        'extends = "page.toml"\nsmall = { train = { width = 0.125, epochs = 1 }, audit.level = "" }'
    )
    np.savez("small.npz", **tiny.images())
    Path("their_model.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))"
    )
    torch.save(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3)).state_dict(), "theirs0.pt")
    record = cli("study", "smaller.toml", "--data", "small.npz", "--seeds", 1, "--out", "out", "--json").json
    assert [row["outcomes"][0]["error"] for row in record["tables"][0]["rows"]] == [None] * 3
    assert "3 of 3 cells are done" in Path("out/smaller-small.md").read_text()
