import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof import InputError
from spikeproof.data.sources import load
from tests.training import tiny

ROOT = Path(__file__).parents[2]
MODEL, DEFENSE = "mine.py:SpikingMLP", "mine.py:NoiseConsistency"


@pytest.fixture
def mine(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/own_method.py", "mine.py")
    flags = ["--model", MODEL, "--defense", DEFENSE, "--set", "NoiseConsistency.weight=0.2"]
    return cli("train", *flags, "--epochs", 1, "--out", "run", "--json").json


def test_the_manuals_example_trains_audits_and_predicts(cli, mine):
    assert mine["accuracy"] > 0.5 and "gtc" in mine
    code = ["--code", MODEL, "--code", DEFENSE]
    assert cli("audit", "run", *code, "--attacks", "fgsm", "--samples", 40, "--out", "audit").status == 0
    record = json.loads(Path("audit/audit.json").read_text())
    assert record["robust"]["accuracy"] < record["clean"]["accuracy"]
    np.save("x.npy", tiny.images(28)["x_test"])
    assert len(cli("predict", "run", "x.npy", *code, "--json").json["predictions"]) == 6


def test_a_run_folder_never_runs_the_code_that_it_names(cli, mine):
    Path("mine.py").write_text("open('ran', 'w')")
    for command in (
        ["audit", "run"],
        ["predict", "run", "x.npy"],
        ["train", "run/recipe.toml", "--out", "b"],
    ):
        outcome = cli(*command)
        assert outcome.status == 2 and "--code mine.py:" in outcome.err
    assert not Path("ran").exists()


def test_a_module_is_trained_in_place_and_resumes(tmp_path):
    def module():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(64, 3))

    whole, resumed, late = module(), module(), module()
    tiny.train(tmp_path / "whole", model=whole, defense="at")
    with tiny.killed_at(4):
        tiny.train(tmp_path / "killed", model=module(), defense="at")
    tiny.train(tmp_path / "killed", model=resumed, defense="at")
    tiny.train(tmp_path / "killed", model=late, defense="at")
    assert not torch.equal(whole[2].weight, module()[2].weight)
    for other in (resumed, late, spikeproof.load(tmp_path / "whole", code=module())):
        assert torch.equal(other[2].weight, whole[2].weight)


def test_a_model_that_keeps_state_trains_as_one_that_does_not(tmp_path):
    class Forgetful(torch.nn.Linear):
        membrane = 0

        def forward(self, x):
            self.membrane = self.membrane + super().forward(x.flatten(1))
            return self.membrane

    plain = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    (forgetful := Forgetful(64, 3)).load_state_dict(plain[1].state_dict())
    for name, model in {"plain": plain, "forgetful": forgetful}.items():
        tiny.train(tmp_path / name, model=model)
    assert torch.equal(forgetful.weight, plain[1].weight) and forgetful.membrane == 0


def test_stod_drops_into_a_spikingjelly_loop():
    pytest.importorskip("spikingjelly")
    from examples.stod_in_spikingjelly import train

    torch.manual_seed(0)
    data = load("fashion-mini")
    model = train(data.train.batches(torch.randperm(6000).split(60)))
    x = data.test.take(slice(None)).expand(4, -1, -1, -1, -1)
    assert (model(x).mean(0).argmax(1) == data.test.labels).float().mean() > 0.6
    assert model[0].orthogonality_error() < 1e-5
    assert model[0].regularizer(model[0](x)) < 0.9 * model[0].regularizer(x)


class Silent(torch.nn.Module):
    """Its membrane is never reset, and stays below the threshold."""

    def __init__(self):
        super().__init__()
        self.hidden, self.head, self.membrane = torch.nn.Linear(64, 3), torch.nn.Linear(3, 3), 0

    def forward(self, x):
        self.membrane = self.membrane + self.hidden(x.flatten(1))
        return self.head((self.membrane > 100).float())

    def step_logits(self, x):
        return self(x)[None]


def test_a_model_with_step_logits_must_keep_no_state_even_if_it_does_not_spike_yet(tmp_path):
    with pytest.raises(InputError, match="keeps state"):
        tiny.train(tmp_path, model=Silent)


class TrainOnlyGradient(torch.nn.Linear):
    def __init__(self, shortcut=False):
        super().__init__(64, 3)
        self.shortcut = shortcut

    def forward(self, x):
        logits = super().forward(x.flatten(1))
        return (logits if self.training else logits.detach()) + (x[:, 0, 0, :3] if self.shortcut else 0)


def test_an_inner_attack_never_runs_blind_unannounced(tmp_path):
    class CalledAsItIs(TrainOnlyGradient):
        def step_logits(self, x):
            return self(x)[None]

    driven = [
        tiny.weights(
            tiny.train(tmp_path / next(iter(start)), model=TrainOnlyGradient, defense="at", at=start)
        )
        for start in ({"random_start": False}, {"eps": 0})
    ]
    assert driven[0] != driven[1]
    with pytest.raises(InputError, match="no input gradient"):
        tiny.train(tmp_path, model=CalledAsItIs, defense="at")
    with pytest.raises(InputError, match=r"at\.surrogate changes the gradient of spikes"):
        tiny.train(tmp_path, model=CalledAsItIs, defense="at", at={"surrogate": "arctan:10"})
    with pytest.warns(UserWarning, match="no gradient reaches weight"):
        tiny.train(tmp_path, model=CalledAsItIs(shortcut=True), defense="at", epochs=0)


def spiking():
    return spikeproof.build("spiking-convnet", shape=(1, 8, 8), classes=3, width=0.125)


@pytest.mark.parametrize("defense", ["pni", "dlif"])
def test_a_module_that_a_defense_has_changed_resumes_and_loads(tmp_path, defense):
    module = spiking()
    with tiny.killed_at(2):
        tiny.train(tmp_path / "killed", model=module, defense=defense, epochs=1)
    resumed = tiny.train(tmp_path / "killed", model=module, defense=defense, epochs=1)
    whole = tiny.train(tmp_path / "whole", model=spiking(), defense=defense, epochs=1)
    assert tiny.weights(resumed) == tiny.weights(whole)
    assert spikeproof.load(resumed, code=module) is module


def test_a_reference_network_is_built_by_the_users_function(tmp_path):
    run = tiny.train(tmp_path, model=spiking, defense="hosnn", epochs=1)
    assert run.load(spiking).layers.stem[0].activation.signature.any()


def test_another_module_of_the_same_shapes_does_not_get_a_finished_runs_weights(tmp_path):
    def module(activation):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3), activation)

    tiny.train(tmp_path, model=module(torch.nn.ReLU()), epochs=0)
    with pytest.raises(InputError, match="the code of your model"):
        tiny.train(tmp_path, model=module(torch.nn.Tanh()), epochs=0)


def test_flat_samples_train_and_edited_code_is_noticed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("flat.npz", x=tiny.images()["x_train"].flatten(1), y=tiny.images()["y_train"])
    source = "import torch\ndef build():\n    print('building')\n    return torch.nn.Linear(64, 3)\n"

    def train(text, *flags):
        Path("net.py").write_text(text)
        return cli("train", "--data", "flat.npz", "--model", "net.py:build", "--out", "my run", *flags)

    with tiny.killed_at(2):
        train(source + "MENDED = False")
    mended = train(source, "--json")
    assert mended.json["epoch"] == 10 and "Your code has changed" in mended.err and "building" in mended.err
    assert "audit 'my run' --code=net.py:build" in train(source + "# A comment.").out
    assert "the code of your model" in train(source.replace("building", "edited")).err
    assert "flat samples" in train(source, "--set", "augment.flip=true").err


def test_plain_numbers_in_an_optimizer_and_in_memory_resume(tmp_path):
    class Counting(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                count = self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
                parameter -= 0.1 / count * parameter.grad

    class Fading(spikeproof.Defense):
        def optimizers(self, model, make):
            return [Counting(model.parameters())]

        def loss(self, step, loss):
            step.memory["weight"] = step.memory.get("weight", 1) * 0.9
            return loss * step.memory["weight"]

    with tiny.killed_at(4):
        tiny.train(tmp_path / "killed", defense=Fading)
    resumed, whole = (tiny.train(tmp_path / name, defense=Fading) for name in ("killed", "whole"))
    assert tiny.weights(resumed) == tiny.weights(whole)
