"""Certified ≤ true ≤ audited, on models whose true robustness is known."""

import numpy as np
import pytest
import torch

import spikeproof
from spikeproof.adapters import adapter
from spikeproof.auditing.cascade import certificates
from spikeproof.graph.bounds.proof import Proof
from tests.auditing.toys import Tricked, blobs, check, exactly_robust, linear, trained

MODEL, X, Y = linear(samples=80)


def stock_linear():
    return MODEL


def test_a_linear_model_is_certified_exactly_at_each_eps_and_in_each_class():
    result = spikeproof.audit(MODEL, X, Y, eps=[0.01, 0.03, 0.9], level="quick")
    exact = [int(exactly_robust(MODEL, X, Y, eps).sum()) / 80 for eps in (0.01, 0.03, 0.9)]
    assert exact[0] > exact[1] > exact[2] == 0 and result.trusted
    assert [point.certified.accuracy for point in result.curve] == exact
    assert [point.robust.accuracy for point in result.curve] == exact
    one = spikeproof.audit(MODEL, X, Y, eps=0.03, level="quick")
    assert np.array_equal(one.adversarial.certified, exactly_robust(MODEL, X, Y, 0.03))
    assert all(row.certified == row.robust > 0 for row in one.per_class)


def test_certified_samples_meet_the_literatures_attacks_and_skip_the_cascade():
    result = spikeproof.audit(MODEL, X, Y, eps=0.03, level="quick")
    fgsm, pgd7, first, *_ = result.attacks
    standing = 80 - fgsm.added - pgd7.added
    assert fgsm.attacked == pgd7.attacked == 80 and check(result, "certificate").passed
    assert first.attacked == standing - result.adversarial.certified.sum() < standing / 2


def test_a_certified_sample_that_falls_voids_the_certificate(monkeypatch):
    monkeypatch.setattr(adapter, "prove", lambda _, x, *__, **___: Proof(torch.ones(len(x), dtype=bool)))
    with pytest.warns(UserWarning, match="VOID"):
        result = spikeproof.audit(MODEL, X, Y, eps=[0, 0.03], level="quick")
    assert not result.trusted and check(result, "certificate").in_doubt
    assert [point.certified for point in result.curve] == [
        None,
        None,
    ] and not result.adversarial.certified.any()
    assert result.robust.accuracy == int(exactly_robust(MODEL, X, Y, 0.03).sum()) / 80


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (Tricked(MODEL, before=lambda x: x + 0.01 * torch.randn_like(x)), {"draws": 1}, "randomized"),
        (MODEL, {"norm": "l2"}, "l2"),
        (Tricked(MODEL, before=torch.sin), {}, "sin"),
    ],
)
def test_without_a_sound_proof_there_is_a_reason_and_no_figure(model, options, reason):
    result = spikeproof.audit(model, X[:6], Y[:6], eps=0.001, attacks="fgsm", **options)
    assert result.certified is None and not result.adversarial.certified.any()
    assert any(note.startswith("No certificate.") and reason in note.lower() for note in result.notes)


def test_where_nothing_can_be_certified_few_samples_are_tried(monkeypatch):
    def counted(model, x, *arguments, **keywords):
        tried.append(len(x))
        return prove(model, x, *arguments, **keywords)

    tried, prove = [], adapter.prove
    monkeypatch.setattr(adapter, "prove", counted)
    result = spikeproof.audit(trained(), *blobs(64, 1), eps=[0.3, 0.4], attacks="fgsm")
    assert result.certified is None and tried == [certificates.SAFEST]


def test_the_command_shows_the_bracket_and_gates_on_it(cli, tmp_path, blank_pages):
    np.savez(data := tmp_path / "test.npz", x=X, y=Y)
    audit = ["audit", f"{__name__}:stock_linear", "--data", data, "--eps", 0.03, "--attacks", "fgsm", "--out"]
    found = cli(*audit, tmp_path / "a", "--json").json
    certified, audited = found["certified"], found["robust"]["accuracy"]
    assert np.load(tmp_path / "a/adversarial.npz")["certified"].mean() == certified["accuracy"] < audited
    met = cli(*audit, tmp_path / "a", "--require-certified", certified["low"] - 0.01)
    assert (
        met.status == 0
        and f"certified {certified['accuracy']:.1%} <= true <= audited {audited:.1%}" in met.out
    )
    assert cli(*audit, tmp_path / "a", "--require-certified", certified["low"] + 0.01).status == 1
    assert cli(*audit, tmp_path / "b", "--norm", "l2", "--require-certified", 0).status == 1
    assert cli(*audit, tmp_path / "a", "--require-certified", 50).status == 2
