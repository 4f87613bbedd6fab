"""The audit's lower bound: samples that provably withstand every attack, and so need no more of them."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from spikeproof import progress
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.graph.bounds.proof import Proof
from spikeproof.ranks import on_first_rank
from spikeproof.records.audit import Check

CHECK = "certificate"
NONE = "No certificate."
# If none of that many is certified, the others are not tried.
SAFEST = 32
# The proof needs a model that these have found no fault with.
NEEDED_CHECKS = ("state", "batch-companions")


def take_out_certified(cascade: Cascade, earlier: Cascade | None) -> None:
    """Runs after the first attacks, which show where a proof is likeliest and also put it to the test.

    `earlier` is the cascade at the ε before. What could not be certified there is not tried again.
    """
    if earlier is not None and earlier.certified is None:
        return
    proof = on_first_rank(
        lambda: _prove_first(cascade) if earlier is None else _prove(cascade, earlier.certified)
    )
    cascade.use_certificate(proof.certified)
    cascade.activity = proof.activity
    if proof.certified is None:
        cascade.notes.append(f"{NONE} {proof.reason}")
        return
    if proof.note and proof.certified.any():
        cascade.notes.append(proof.note)
    progress.say(f"  certified {int(proof.certified.sum())} of {len(proof.certified)}")
    put_to_the_test(cascade, cascade.worst.correct)


def put_to_the_test(cascade: Cascade, correct: Tensor) -> None:
    """One certified sample that is not `correct` [N] voids the certificate."""
    if cascade.certified is None:
        return
    fallen = cascade.samples.places[cascade.certified & (correct < 1)].tolist()
    if not fallen:
        detail = f"None of the {int(cascade.certified.sum())} certified samples fell to an attack."
        cascade.add_check(Check(name=CHECK, passed=True, detail=detail))
        return
    detail = f"Attacks broke {len(fallen)} certified samples, the first of them test sample {fallen[0]}."
    remedy = (
        "That is a fault in spikeproof's bounds. Rely on no certificate for this model, and please report it."
    )
    warnings.warn(f"THE CERTIFICATE IS VOID. {detail}", stacklevel=1)
    cascade.use_certificate(None)
    cascade.add_check(Check(name=CHECK, passed=False, detail=detail, remedy=remedy))
    cascade.notes.append(f"{NONE} It is void, because a certified sample fell to an attack.")


def _prove_first(cascade: Cascade) -> Proof:
    """Tries the safest samples first, so that a model without any certificate costs next to nothing."""
    if reason := _obstacle(cascade):
        return Proof(None, reason)
    right = cascade.worst.clean.correct > 0
    safest = torch.zeros_like(right).index_fill(0, cascade.worst.danger.argsort(stable=True)[:SAFEST], True)
    first, others = _prove(cascade, safest, give_up=True), right & ~safest
    if first.certified is None or not others.any():
        return first
    if not first.certified.any():
        return Proof(None, f"None of the {SAFEST} safest samples could be certified, so no more were tried.")
    return first.joined(_prove(cascade, others))


def _prove(cascade: Cascade, chosen: Tensor | None, give_up: bool = False) -> Proof:
    """For all samples, of which only the `chosen` [N] are tried."""
    assert chosen is not None
    if not chosen.any():
        return Proof(chosen.clone())
    x, y = cascade.samples.x[chosen], cascade.samples.y[chosen]
    proof = cascade.model.prove(x, y, cascade.threat, give_up)
    return (
        proof
        if proof.certified is None
        else replace(proof, certified=chosen.masked_scatter(chosen, proof.certified))
    )


def _obstacle(cascade: Cascade) -> str | None:
    """Why a proof about the module that the audit calls would not be one about the deployed model."""
    findings = cascade.findings
    if findings.randomized:
        return "The model is randomized, and a proof needs one answer for each input."
    if failed := [
        check.name for check in findings.checks if check.name in NEEDED_CHECKS and not check.passed
    ]:
        return f"The model failed the check {failed[0]}."
    return None
