"""Checking that a model's logits do not depend on its earlier calls, wherever it may keep their traces."""

import torch
from torch import Tensor

from spikeproof.adapters.adapter import Adapter
from spikeproof.adapters.comparing import differ
from spikeproof.records.audit import Check

NAME = "state"
CALLS = 12  # Enough for a short memory to fill, and for noise of only two values to show both.
ROOM = 4  # Logits may lie this many times further apart than noise moved them from one call to the next.
REMEDY = "Reset the state at the start of forward(), or give the module that holds it a reset() method."


def check_state(model: Adapter, x: Tensor, first: Tensor) -> tuple[Check, bool]:
    """The check, and whether the same input and seed give the same logits. `first` are those of the first call."""
    model.logits(x.roll(1, 0).flip(-1))
    if differ(first, model.logits(x)):
        if not _is_noise(model, x, first):
            return _failed("An input's logits depend on the calls before it."), False
        detail = "Logits vary between calls whatever the seed, but not with the calls before: taken as noise."
        return Check(name=NAME, passed=True, detail=detail), False
    if model.carried:
        detail = f"An input's logits depend on earlier calls, which change {', '.join(model.carried[:5])}."
        repair = "Put that state back before every call, which the deployed model does not do."
        return _failed(detail, repair), True
    return Check(name=NAME, passed=True, detail="Earlier calls do not change an input's logits."), True


def after_attacks(checks: list[Check], before: Tensor, after: Tensor) -> list[Check]:
    """`checks`, given the logits of the same inputs and draw before and after the attacks.

    Some state moves too slowly to show in a few calls, or only with inputs that are not clean.
    """
    if not differ(before, after):
        return checks
    drifted = _failed("The same inputs got other logits after the attacks than before them.")
    return [drifted if check.name == NAME and check.passed else check for check in checks]


def _is_noise(model: Adapter, x: Tensor, first: Tensor) -> bool:
    """A generator of the model's own never settles or drifts, and takes no notice of other inputs. State does."""
    repeated = torch.stack([model.logits(x) for _ in range(2 * CALLS)])
    for _ in range(CALLS):
        model.logits(x.flip(-1) / 2 + x.max() / 2)
    seen = torch.stack([first, *repeated, *(model.logits(x) for _ in range(CALLS))]).flatten(1)
    noise = repeated[CALLS:].flatten(1).diff(dim=0).norm(dim=1).max()
    return bool((seen - repeated[-1].flatten()).norm(dim=1).max() <= ROOM * noise)


def _failed(detail: str, escalation: str | None = None) -> Check:
    return Check(name=NAME, passed=False, detail=detail, escalation=escalation, remedy=REMEDY)
