import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.attacks.catalog import ATTACKS
from spikeproof.attacks.route import Route
from spikeproof.attacks.target import Access
from spikeproof.auditing.result import AuditResult
from spikeproof.nn.gradients import ASSG
from tests.attacks import bench
from tests.devices.test_manual import WHOLE_AUDITS
from tests.training import tiny
from tests.training.cases import settings_of


@pytest.mark.parametrize("name", ATTACKS)
def test_every_attack_proposes_what_it_does_on_the_cpu(name):
    """In double precision, so that the order of a sum cannot turn a spike or a sign."""
    for norm in ATTACKS[name].norms:
        shape = bench.FRAMES if norm == "l0" else bench.IMAGE
        model, x = bench.spiking(shape).double(), bench.inputs(shape).double()
        y, rest = bench.labels(model, x), (bench.threat_for(norm, shape), Access(Route(ASSG())))
        expected = bench.run(name, model, x, y, *rest, **bench.short(name))
        found = bench.run(name, model.cuda(), x.cuda(), y.cuda(), *rest, **bench.short(name))
        assert torch.isclose(found.cpu(), expected, atol=1e-4, rtol=0).float().mean() > 0.95


def test_the_headline_holds_when_the_worst_inputs_are_scored_on_the_cpu(tmp_path, cli):
    run = spikeproof.train(tmp_path / "run", device="cuda", defense="at", epochs=3)
    found = cli(
        "audit", run.folder, "--level", "quick", "--samples", 200, "--out", out := tmp_path / "a", "--json"
    ).json
    assert (found["kernel"], found["device"], found["trusted"]) == ("triton", "cuda:0", True)
    saved = AuditResult.read(out).adversarial
    correct = spikeproof.load(run)(torch.as_tensor(saved.x)).argmax(1) == torch.as_tensor(saved.y)
    assert 0.2 < found["robust"]["accuracy"] == pytest.approx(correct.float().mean().item(), abs=0.0051)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("stod,ctrw", ["--level", "quick"]),
        ("at", ["--level", "quick", "--eps", "0.01,0.1"]),
        ("events", ["--level", "quick", "--norm", "l0", "--eps", 3]),
    ],
)
def test_audit_and_diagnosis(case, options, tmp_path, cli):
    settings = settings_of(case)
    np.savez(data := tmp_path / "data.npz", **settings["data"])
    run = tiny.train(tmp_path / "run", "cuda", **{**settings, "data": str(data)})
    found = cli("audit", run.folder, *options, "--json").json
    assert found["device"] == "cuda:0"
    assert found["robust"]["accuracy"] <= found["clean"]["accuracy"] + 0.1
    assert cli("diagnose", run.folder, "--json").json["device"] == "cuda:0"


@pytest.mark.parametrize("name", WHOLE_AUDITS)
def test_a_whole_audit_finds_what_it_does_on_a_cpu(name, tmp_path, cli):
    words = f"audit {WHOLE_AUDITS[name]} --level quick --samples 6 --json".split()
    cpu, cuda = (cli(*words, "--device", on, "--out", tmp_path / on).json for on in ("cpu", "cuda"))
    assert cuda["device"] == "cuda:0" and not any("given up" in note for note in cuda["notes"])
    assert cuda["robust"]["accuracy"] == pytest.approx(cpu["robust"]["accuracy"], abs=0.2)
