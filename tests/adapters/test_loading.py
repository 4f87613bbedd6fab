import argparse
import collections
import dataclasses
import datetime
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from spikeproof import usercode
from spikeproof.adapters.foreign.loading import load_model
from spikeproof.errors import InputError
from spikeproof.records.flags import Driving

HERE = __name__


def build(width=3):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width))


def build_parallel():
    return nn.DataParallel(build())


def build_needy(width):
    return [width]


WEIGHTS = {key: torch.full_like(tensor, 7) for key, tensor in build().state_dict().items()}


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    rebuilt = 0

    def __setstate__(self, state):
        Config.rebuilt += 1


class EasyDict(dict):
    pass


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def prefixed(prefix):
    return {prefix + key: tensor for key, tensor in WEIGHTS.items()}


def whole_training_state():
    optimizer = torch.optim.Adam((model := build()).parameters())
    model(torch.eye(4)).square().sum().backward()
    optimizer.step()
    return {
        "model": prefixed("module."),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1]).state_dict(),
        "args": argparse.Namespace(out=Path("runs"), device=torch.device("cpu"), steps=range(4)),
        "accuracy": np.float64(0.9),
        "history": collections.defaultdict(list, loss=[np.float32(1), np.arange(3)]),
        "random": np.random.RandomState(0).get_state(),
        "config": [Config(), EasyDict(a=1), types.SimpleNamespace(a=1), datetime.date(2020, 1, 1)],
    }


SAVED = {
    "plain": lambda: WEIGHTS,
    "state_dict": lambda: {"state_dict": WEIGHTS, "epoch": 3},
    "net": lambda: {"net": prefixed("module."), "max_test_acc": 0.5},
    "compiled": lambda: prefixed("_orig_mod.module."),
    "lightning": lambda: {"state_dict": prefixed("backbone.")},
    "lightning, compiled": lambda: {"state_dict": prefixed("model._orig_mod.")},
    "lightning, nested": lambda: {"state_dict": prefixed("task.net.module.")},
    "one layer compiled": lambda: {key.replace("0.", "0._orig_mod."): t for key, t in WEIGHTS.items()},
    "another key": lambda: {"snn": WEIGHTS, "epoch": 3},
    "a tuple": lambda: (WEIGHTS, 3),
    "no batch counter": lambda: {key: tensor for key, tensor in WEIGHTS.items() if "batches" not in key},
    "whole training state": whole_training_state,
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", SAVED)
def test_checkpoints_load_as_people_save_them(name, zipped, tmp_path):
    torch.save(SAVED[name](), tmp_path / "w.pth.tar", _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    try:
        model = load_model(f"{HERE}:build", tmp_path / "w.pth.tar").model
    except InputError as refusal:
        assert not zipped and torch.__version__ >= "2.14" and "from before 1.6" in str(refusal)
        return
    assert (model[0].weight == 7).all() and (model[1].running_var == 7).all()
    assert Config.rebuilt == 0 and set(torch.serialization.get_safe_globals()) == allowed


def test_safetensors_load_into_a_factory_that_wraps_its_model(tmp_path):
    save_file(WEIGHTS, tmp_path / "w.bin")
    assert (load_model(f"{HERE}:build_parallel", tmp_path / "w.bin").model[0].bias == 7).all()


def test_a_checkpoint_that_asks_for_a_call_is_refused_and_nothing_is_called(tmp_path):
    torch.save({"model": WEIGHTS, "extra": Touching(tmp_path / "touched")}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="runs no pickled code"):
        load_model(f"{HERE}:build", tmp_path / "w.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (build(), "whole pickled torch.nn.modules.container.Sequential"),
        ({"student": WEIGHTS, "teacher": WEIGHTS}, r"keys \['student', 'teacher'\]"),
        ({**WEIGHTS, "0.total_ops": torch.zeros(1)}, "1 unexpected: 0.total_ops"),
        (
            {key.replace("0.", "fc."): t for key, t in WEIGHTS.items()},
            "2 missing: 0.weight, 0.bias; 2 unexpected",
        ),
        (build(5).state_dict(), r"0.weight \(\[5, 4\] for \[3, 4\]\)"),
    ],
)
def test_what_does_not_fit_is_listed(stored, message, tmp_path):
    torch.save(stored, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        load_model(f"{HERE}:build", tmp_path / "w.pt")


@pytest.mark.parametrize("keep", [0, 0.5])
def test_a_cut_off_file_is_called_damaged(keep, tmp_path):
    torch.save(WEIGHTS, path := tmp_path / "w.pt")
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    with pytest.raises(InputError, match="damaged"):
        load_model(f"{HERE}:build", path)


def test_the_factory_gets_its_arguments():
    assert load_model(f"{HERE}:build", None, Driving(arguments={"width": 9})).model[0].out_features == 9


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("build_needy", {}, "missing a required argument: 'width'.*--arg KEY=VALUE"),
        ("build", {"depth": 2}, r"build\(width=3\).*'depth'"),
        ("build", {"width": -1}, "failed with RuntimeError"),
        ("build_needy", {"width": 1}, "returned a list"),
        ("WEIGHTS", {}, "is a dict"),
    ],
)
def test_a_factory_that_gives_no_model_is_explained(name, arguments, message):
    with pytest.raises(InputError, match=message):
        load_model(f"{HERE}:{name}", None, Driving(arguments=arguments))


OTHERS = {key: torch.ones_like(tensor) for key, tensor in WEIGHTS.items()}


@pytest.mark.parametrize(
    ("stored", "rival"),
    [
        ({"model": WEIGHTS, "model_ema": OTHERS}, "model_ema"),
        ({"state_dict": prefixed("module."), "swa": {"n": 3, "net": OTHERS}}, "swa.net"),
        ({"net": WEIGHTS, "ema": {"decay": 0.9, "shadow": list(OTHERS.values())}}, "ema.shadow"),
        (whole_training_state(), None),
        ({"model": WEIGHTS, "critic": nn.Linear(2, 2).state_dict()}, None),
    ],
)
def test_a_second_set_of_weights_is_noted_whatever_its_name(stored, rival, tmp_path):
    torch.save(stored, tmp_path / "w.pt")
    model, notes = load_model(f"{HERE}:build", tmp_path / "w.pt")
    assert (model[0].weight == 7).all() and [rival in note for note in notes] == [True] * bool(rival)


@pytest.mark.parametrize(
    ("stored", "key"),
    [
        ({"student": OTHERS, "teacher": WEIGHTS}, "teacher"),
        ([OTHERS, WEIGHTS], "1"),
        (
            {"state_dict": prefixed("ema.module.") | {f"net.{k}": t for k, t in OTHERS.items()}},
            "state_dict.ema",
        ),
    ],
)
def test_one_of_two_equal_sets_must_be_chosen_by_its_key(stored, key, tmp_path):
    torch.save(stored, path := tmp_path / "w.pt")
    with pytest.raises(InputError, match=f"{key}.*--weights-key"):
        load_model(f"{HERE}:build", path)
    assert (load_model(f"{HERE}:build", path, Driving(weights_key=key)).model[0].weight == 7).all()
    with pytest.raises(InputError, match="Unknown key"):
        load_model(f"{HERE}:build", path, Driving(weights_key=key + "s"))


@pytest.mark.parametrize("prefix", ["model.", "model._orig_mod.", "task.net."])
def test_with_tensors_beside_the_models_the_refusal_names_the_key_that_works(prefix, tmp_path):
    torch.save(
        {"state_dict": {"criterion.weight": torch.ones(3), **prefixed(prefix)}}, path := tmp_path / "w.pt"
    )
    with pytest.raises(InputError, match=r"criterion\.weight") as refusal:
        load_model(f"{HERE}:build", path)
    key = str(refusal.value).partition("--weights-key ")[2].removesuffix(".")
    assert (load_model(f"{HERE}:build", path, Driving(weights_key=key)).model[0].weight == 7).all()


def test_a_refusal_never_advises_a_key_that_fails(tmp_path):
    torch.save({"state_dict": prefixed("model.") | {"model.extra": torch.ones(1)}}, tmp_path / "w.pt")
    with pytest.raises(InputError, match="unexpected") as refusal:
        load_model(f"{HERE}:build", tmp_path / "w.pt")
    assert "--weights-key" not in str(refusal.value)


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt", "os.remove('w.pt')", "os.chdir('..')"])
def test_a_script_that_trains_when_imported_cannot_replace_the_weights(ending, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(WEIGHTS, "w.pt")
    before = Path("w.pt").read_bytes()
    Path("script.py").write_text(
        f"import os, torch\nfrom {HERE} import build\ntorch.save(build().state_dict(), 'w.pt')\n{ending}"
    )
    with pytest.raises(InputError, match=r"wrote over w\.pt, which has been put back"):
        load_model("script.py:build", Path("w.pt"))
    assert (tmp_path / "w.pt").read_bytes() == before


@pytest.mark.parametrize("package", [True, False], ids=["package", "folder"])
@pytest.mark.parametrize(
    "imports",
    [
        "from nets.parts import WIDTH",
        "from .parts import WIDTH",
        "from parts import WIDTH",
        "from top import WIDTH",
    ],
)
def test_a_model_imports_its_own_projects_modules_from_any_folder(imports, package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for width in (5, 6):
        (folder := tmp_path / f"project-{width}/nets").mkdir(parents=True)
        (folder / "net.py").write_text(f"import torch\n{imports}\nbuild = lambda: torch.nn.Linear(4, WIDTH)")
        for module in ["parts.py", "../top.py", *["__init__.py"] * package]:
            (folder / module).write_text(f"WIDTH = {width}")
        assert load_model(f"project-{width}/nets/net.py:build").model.out_features == width
        assert f"WIDTH = {width}" in usercode.imported_sources(f"project-{width}/nets/net.py:build")
