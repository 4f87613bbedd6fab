"""Searching a recorded pass for activations that are flat almost everywhere, however their code is written.

Every call that is not linear is a suspect. The code around it is cut out as a formula of one membrane, and run
on other values. If it is a staircase, it replaces what the survey saw of its parts.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from spikeproof.adapters.foreign.backward.lending import CASTS
from spikeproof.adapters.foreign.detection.staircases import Staircase, find_staircase, flat_outputs
from spikeproof.adapters.foreign.detection.tape import Formula, Node, Tape, formulas_through
from spikeproof.adapters.foreign.detection.thresholds import Step, passes_gradient
from spikeproof.adapters.foreign.intercept import Key, items_in

# These bend nothing, so no staircase begins with one. Leaving a name out only costs time.
LINEAR = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "batch_norm", "dropout"),
    *("detach", "data", "clone", "contiguous", "copy", "set", "getitem", "setitem", "where", "masked_fill"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("stack", "cat", "repeat", "expand", "expand_as", "view_as", "mean", "sum", "requires_grad"),
}

# The last staircase that each stretch of code has been, which spares most searches.
Guesses = dict[Hashable, Staircase]


@dataclass(eq=False)
class Activation:
    """A tensor that is a flat function of its input.

    Its kind is what made it: a function that is one step, a comparison of a membrane, a comparison that encodes
    or samples, a formula that is a staircase, or something that the audit cannot see into.
    """

    kind: Literal["function", "comparison", "encoder", "staircase", "opaque"]
    key: Key
    values: Tensor  # The distance to the threshold, or a staircase's membrane, where those are known.
    step: Step | Staircase | None
    module: str
    place: str
    weights: int
    node: Node | None = None
    used: bool = False  # It feeds weights or the output as a signal, not as a mask, and the output needs it.
    end: Key | None = None  # The sum that lends it a smooth function's gradient.
    start: tuple[Key, int] | None = (
        None  # The first call of a staircase, and which of its tensors is the membrane.
    )
    bare: bool = False  # A staircase that has no gradient of its own.


def with_staircases(tape: Tape, activations: list[Activation], guesses: Guesses) -> list[Activation]:
    """`activations` with the staircases of the pass in place of their parts."""
    search = _Search(activations, guesses)
    for node in tape.nodes:
        search.visit(node)
    kept = [found for found in activations if found.node not in search.explained]
    return sorted(kept + search.found, key=lambda found: found.node.number if found.node else 0)


class _Search:
    def __init__(self, activations: list[Activation], guesses: Guesses) -> None:
        self.found: list[Activation] = []
        self.explained: set[Node | None] = set()
        self._seen = {activation.node: activation for activation in activations}
        self._stepped: set[Node] = set()  # Staircases' outputs, and what is made from those alone.
        self._guesses, self._refuted = guesses, set[Hashable]()
        self._flat: dict[Hashable, bool] = {}

    def visit(self, node: Node) -> None:
        analog = [parent for parent in node.parents if parent.analog and parent not in self._stepped]
        flat_input = not (analog or node.weighted)
        if node.users and node not in self.explained and _bends(node, flat_input):
            settled = any(self._settles(formula, node) for formula in formulas_through(node))
            if not (settled or flat_input or node in self._seen) and self._is_flat(node):
                self.found.append(
                    Activation(
                        "opaque",
                        node.key,
                        node.value,
                        None,
                        node.module,
                        node.place,
                        node.weights,
                        node,
                        True,
                    )
                )
        if flat_input and any(parent in self._stepped for parent in node.parents):
            self._stepped.add(node)
            if node in self._seen and self._seen[node].kind == "opaque" and not _bends(node, True):
                self.explained.add(node)

    def _settles(self, formula: Formula, suspect: Node) -> bool:
        """Whether the formula is a staircase, or a single step that the survey has understood already."""
        end, parts = formula.nodes[-1], [self._seen[node] for node in formula.nodes if node in self._seen]
        if (
            len(parts) == 1
            and (part := parts[0]).kind != "opaque"
            and part.node
            and not isinstance(part.key[0], str)
        ):
            straight = not any(_bends(node, False) for node in formula.upstream(part.node))
            if straight and (part.end or not end.analog):
                return True
        if any(node in self.explained for node in formula.nodes) or _runs_through_time(formula):
            return False
        # Rounding the input is an obstacle that straight-through gradients pass. It is no layer of neurons.
        in_function = any(isinstance(node.key[0], type | str) for node in formula.nodes)
        if not (formula.root.weights or in_function or any(part.end for part in parts)):
            return True
        if not (end.analog or (end is suspect and not parts) or any(part.used for part in parts)):
            return False
        if (staircase := self._staircase(formula)) is None:
            return False
        if (
            len(formula.nodes) == 1
            and parts
            and parts[0].kind == "function"
            and staircase.thresholds.shape[1] == 1
        ):
            return True
        self._enter(formula, staircase, parts[0].node if parts and parts[0].node else end)
        return True

    def _staircase(self, formula: Formula) -> Staircase | None:
        code = tuple(node.key[0] for node in formula.nodes)
        if (here := (formula.nodes[-1].module, code)) in self._refuted:
            return None
        guess = self._guesses.get(here) or self._guesses.get(code)
        if staircase := find_staircase(formula, formula.root.value.detach(), guess):
            self._guesses[here] = self._guesses[code] = staircase
        elif here not in self._guesses:
            self._refuted.add(here)
        return staircase

    def _enter(self, formula: Formula, staircase: Staircase, named_after: Node) -> None:
        root, first, end = formula.root, formula.nodes[0], formula.nodes[-1]
        assert first.call is not None
        tensors = items_in(first.call.operands, Node | Tensor)
        position = next(index for index, item in enumerate(tensors) if item is root)
        self.found.append(
            Activation(
                *("staircase", end.key, root.value.detach(), staircase),
                *(named_after.module, named_after.place, root.weights, end, True),
                start=(first.key, position),
                bare=not passes_gradient(formula, (staircase.spanning(root.value),), 0),
            )
        )
        self.explained.update(formula.nodes)
        self._stepped.add(end)

    def _is_flat(self, node: Node) -> bool:
        """For a call that is in no staircase, such as `v // threshold` where both depend on the input."""
        if not (node.weights and all(each.value.is_floating_point() for each in (node, *node.parents))):
            return False
        if (site := (node.module, node.key[0])) not in self._flat:
            self._flat[site] = flat_outputs(
                lambda *values: node.run(dict(zip(node.parents, values, strict=True))),
                [parent.value for parent in node.parents],
            ) == [True]
        return self._flat[site]


def _bends(node: Node, flat_input: bool) -> bool:
    if node.call is None or not node.parents:
        return False
    if node.call.name in CASTS:  # Whole numbers lose nothing when they are cast.
        return (
            not (flat_input or node.value.is_floating_point()) and node.parents[0].value.is_floating_point()
        )
    return node.call.name not in LINEAR or bool(node.call.kwargs.get("rounding_mode"))


def _runs_through_time(formula: Formula) -> bool:
    """With a constant current, all steps of a neuron are one formula. Each step must stay a spike of its own."""
    suspects = [node for node in formula.nodes if _bends(node, False)]
    return len({node.key[0] for node in suspects}) < len(suspects) and any(
        earlier.key[0] == node.key[0] for node in suspects for earlier in formula.upstream(node)
    )
