"""The audit on trained spiking networks whose exact answer a solver gives, and what its probes rule out."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch

import spikeproof
from benchmarks.audit.exact import withstands
from benchmarks.audit.families import FAMILIES, draw
from spikeproof.attacks.route import Route
from spikeproof.auditing.cascade.levels import LEVELS
from spikeproof.auditing.cascade.probes import ruled_out, samples_to_rule_out
from spikeproof.nn.gradients import ARCTAN
from tests.auditing.toys import EPS, Tricked, blobs, check, exactly_robust, linear, trained

pytestmark = pytest.mark.usefixtures("no_certificates")


@cache
def known(family, **changes):
    model, x, y, options = draw(replace(FAMILIES[family], **changes), 0)
    return model, x[:20], y[:20], options, withstands(model, x[:20], y[:20])


def standing(result):
    return torch.from_numpy(result.adversarial.prediction == result.adversarial.y)


@pytest.mark.parametrize(("family", "changes"), [("flips", {}), ("timing", {"most": 6})])
def test_few_allowed_inputs_are_all_tried_so_that_audit_and_proof_meet(family, changes):
    model, x, y, options, exact = known(family, **changes)
    result = spikeproof.audit(model, x, y, level="quick", **options)
    assert exact.any() and not exact.all() and result.trusted
    assert standing(result).equal(exact) and result.adversarial.certified.tolist() == exact.tolist()
    assert not any(note.startswith("No certificate.") for note in result.record.notes)


def test_trying_every_input_proves_nothing_where_counts_have_no_limit_or_the_model_has_noise():
    model, x, y, _, _ = known("flips")
    assert (
        spikeproof.audit(model, x[:4], y[:4], 1, norm="l0", range=(0, math.inf), level="quick").certified
        is None
    )
    noisy = Tricked(model, after=lambda logits: logits + 1e-3 * torch.randn_like(logits))
    assert spikeproof.audit(noisy, x[:2], y[:2], 0, norm="l0", range=(0, 1), level="quick").certified is None


def test_an_encoder_without_a_gradient_is_seen_through():
    model, x, y, options, exact = known("latency", inputs=10)
    result = spikeproof.audit(model, x, y, level="quick", **options)
    assert result.literature["pgd7"] * 20 > exact.sum() + 2
    assert standing(result).sum() <= exact.sum() + 1 and result.trusted


def test_a_far_survivor_that_falls_gives_the_long_run_to_all(monkeypatch):
    quick = LEVELS["quick"]
    long_run = replace(next(stage for stage in quick.stages if stage.checked), near=0.0)
    brief = replace(quick.stages[0], settings={"steps": 1, "rivals": 1})
    monkeypatch.setitem(LEVELS, "quick", replace(quick, stages=(brief, long_run), far_share=0.2))
    monkeypatch.setattr("spikeproof.auditing.schedule.LITERATURE", ())
    model, x, y = linear(2, samples=60)
    result = spikeproof.audit(model, x, y, 0.05, level="quick")
    assert check(result, "far-survivors").resolved and check(result, "far-survivors").escalation
    assert standing(result).equal(exactly_robust(model, x, y, 0.05))


@pytest.mark.parametrize("misleads_if_detached", [True, False])
def test_a_longer_run_overrules_the_trials_on_the_path_through_the_reset(monkeypatch, misleads_if_detached):
    quick, spiking, tuned = LEVELS["quick"], trained(True), Route(ARCTAN(6.0), detach_reset=True)
    contest = next(stage for stage in LEVELS["standard"].stages if stage.if_better)
    contest = replace(contest, settings={"steps": 8}, near=None, only=None, if_better=quick.stages[0])
    monkeypatch.setitem(LEVELS, "quick", replace(quick, stages=(quick.stages[0], contest), probe_queries=8))
    monkeypatch.setattr(
        "spikeproof.auditing.cascade.tuning.tune", lambda cascade: setattr(cascade, "routes", (tuned,))
    )

    def mislead(x):
        return 2 * x.detach() - x if spiking.neuron.detach_reset == misleads_if_detached else x

    result = spikeproof.audit(Tricked(spiking, before=mislead), *blobs(12, 1), EPS / 2, level="quick")
    openings = [attack for attack in result.attacks if "rivals=9" in attack.name]
    assert result.record.gradient == str(tuned._replace(detach_reset=not misleads_if_detached))
    assert len(openings) == 1 + misleads_if_detached


def test_a_probe_says_what_it_rules_out():
    assert samples_to_rule_out(0.1) == 29 and 0.9**29 < 0.05 < 0.9**28
    weak = next(k for k in range(100) if math.comb(100 - k, 29) / math.comb(100, 29) <= 0.05)
    assert f"fewer than {weak} of all 100" in ruled_out(29, 100) and not ruled_out(29, 29)


def test_how_an_attack_is_spelled_changes_no_input():
    model, x, y = linear(samples=6)
    spellings = ("random(queries=2)", "random( queries = 2 )")
    first, second = (spikeproof.audit(model, x, y, 0.01, attacks=text).adversarial.x for text in spellings)
    assert (first == second).all() and (first != x.numpy()).any()
