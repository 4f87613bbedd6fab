"""Searching a recorded pass for activations that are flat almost everywhere, however their code is written.

Every call that is not linear is a suspect. The code around it is cut out as a formula of one membrane, and run
on other values. If that is a staircase, it replaces what the survey saw of its parts.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from spikeproof.adapters.foreign.detection.detach_idiom import SUMS
from spikeproof.adapters.foreign.detection.lineage import CASTS
from spikeproof.adapters.foreign.detection.staircases import Staircase, find_staircase, is_flat
from spikeproof.adapters.foreign.detection.tape import Formula, Tape, TapeNode, formulas_through
from spikeproof.adapters.foreign.detection.thresholds import Threshold, passes_gradient
from spikeproof.adapters.foreign.intercept import Key, items_in

# No staircase begins with one of these. Leaving a name out only costs time.
LINEAR = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "batch_norm", "dropout"),
    *("detach", "data", "clone", "contiguous", "copy", "set", "getitem", "setitem", "where", "masked_fill"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "view_as"),
    *("stack", "cat", "chunk", "split", "unbind", "repeat", "expand", "expand_as", "mean", "sum"),
}
MOST_LEVELS, VALUES_PER_LEVEL = 32, 8

# What made an activation: a Function that is one step, a comparison of a membrane, a comparison that encodes or
# samples, a formula that is a staircase, or code that the audit cannot see into.
Kind = Literal["function", "comparison", "encoder", "staircase", "opaque"]
# The last staircase that each stretch of code has been, which spares most searches.
Guesses = dict[Hashable, Staircase]


@dataclass(eq=False)
class Activation:
    """One call's result that is a flat function of its input."""

    kind: Kind
    key: Key
    node: TapeNode
    values: Tensor  # The distance to the threshold, or a staircase's membrane, where those are known.
    step: Threshold | Staircase | None = None
    used: bool = False  # It feeds weights or the output as a signal, not as a mask, and the output needs it.
    end: Key | None = None  # The sum of a detach idiom, which lends it a smooth function's gradient.
    start: tuple[Key, int] | None = (
        None  # A staircase's first call, and which of its tensors is the membrane.
    )
    own_gradient: bool = False  # Whether a staircase has one.


def with_staircases(tape: Tape, activations: list[Activation], guesses: Guesses) -> list[Activation]:
    """`activations` with staircases in place of their parts, and with any other flat code that the tape shows."""
    search = _Search(activations, guesses)
    for node in tape.nodes:
        search.visit(node)
    kept = [found for found in activations if found.node not in search.explained]
    return sorted([*kept, *search.found, *_few_valued(tape, kept)], key=lambda found: found.node.number)


class _Search:
    def __init__(self, activations: list[Activation], guesses: Guesses) -> None:
        self.found: list[Activation] = []
        self.explained: set[TapeNode] = set()
        self._seen, self._guesses = {activation.node: activation for activation in activations}, guesses
        self._stepped: set[TapeNode] = set()  # The outputs of staircases, and what is made from those alone.
        self._refuted: set[Hashable] = set()
        self._flat: dict[Hashable, bool] = {}

    def visit(self, node: TapeNode) -> None:
        analog = node.weighted or any(each.analog and each not in self._stepped for each in node.parents)
        # Spikes lose nothing when they are cast to integers.
        suspect = _is_nonlinear(node) and (analog or not (node.call and node.call.name in CASTS))
        if suspect and node.users and node not in self.explained:
            settled = any(self._settles(formula, node) for formula in formulas_through(node))
            if not (settled or node in self._seen) and self._is_flat(node):
                self.found.append(Activation("opaque", node.key, node, node.value, used=True))
        if not analog and self._stepped.intersection(node.parents):
            self._stepped.add(node)
            # A part of a staircase's output may have two values by chance.
            if (
                node in self._seen
                and self._seen[node].kind == "opaque"
                and not (suspect and self._is_flat(node))
            ):
                self.explained.add(node)

    def _settles(self, formula: Formula, suspect: TapeNode) -> bool:
        """Whether the formula is a staircase, or a single step that the survey has understood already."""
        end, parts = formula.nodes[-1], [self._seen[node] for node in formula.nodes if node in self._seen]
        if len(parts) == 1 and _is_understood(parts[0], formula):
            return True
        if self.explained.intersection(formula.nodes) or _runs_through_time(formula):
            return False
        # Rounding the input is an obstacle that straight-through gradients pass. It is no layer of neurons.
        functions = [node for node in formula.nodes if node.call and node.call.is_function]
        if not (formula.root.weights or functions or any(part.end for part in parts)):
            return True
        if not (end.analog or (end is suspect and not parts) or any(part.used for part in parts)):
            return False
        if (staircase := self._staircase(formula)) is None:
            return False
        if [part.kind for part in parts] != ["function"] or len(formula.nodes) + staircase.count > 2:
            self._enter(formula, staircase, parts[0].node if parts else next(iter(functions), end))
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

    def _enter(self, formula: Formula, staircase: Staircase, namesake: TapeNode) -> None:
        root, first, end = formula.root, formula.nodes[0], formula.nodes[-1]
        tensors = items_in(first.call.operands if first.call else (), TapeNode | Tensor)
        start = first.key, next(index for index, item in enumerate(tensors) if item is root)
        own = any(
            passes_gradient(formula, (staircase.spanning(root.value, width),), 0) for width in (1, 1e-3)
        )
        node = replace(end, module=namesake.module, place=namesake.place, weights=root.weights)
        self.found.append(
            Activation("staircase", end.key, node, root.value.detach(), staircase, True, None, start, own)
        )
        self.explained.update(formula.nodes)
        self._stepped.add(end)

    def _is_flat(self, node: TapeNode) -> bool:
        """Test a call that is in no staircase, such as a whole neuron in one Function or in one kernel."""
        assert node.call is not None
        inputs = [parent for parent in node.parents if parent.value.is_floating_point()]
        has_weights = any(weight.ndim > 1 for weight in items_in(node.call.operands, nn.Parameter))
        if not (inputs and node.value.is_floating_point() and (node.weights or has_weights)):
            return False
        if (site := (node.module, node.key[0], node.position)) not in self._flat:
            recorded = {parent: parent.value.detach() for parent in node.parents}
            self._flat[site] = is_flat(
                lambda *values: node.run(recorded | dict(zip(inputs, values, strict=True))),
                [parent.value for parent in inputs],
                may_rescale=node.call.is_function and node.value.shape == inputs[0].value.shape,
            )
        return self._flat[site]


def _few_valued(tape: Tape, activations: list[Activation]) -> Iterator[Activation]:
    """Code out of sight cannot be run again. It is doubted if it gives very few values, or only ever one."""
    listed = {activation.node for activation in activations if activation.used}
    for site, nodes in tape.unseen.items():
        if nodes[0].weights and any(node.users for node in nodes) and not listed.intersection(nodes):
            values = torch.cat([node.value.detach().flatten().float() for node in nodes])
            if len(values.unique()) <= min(len(values) / VALUES_PER_LEVEL, MOST_LEVELS):
                yield Activation("opaque", (site, 0), nodes[0], nodes[0].value, used=True)


def _is_understood(part: Activation, formula: Formula) -> bool:
    """Whether the survey's slope at `part`, the formula's only step, is all that the formula needs."""
    # An encoder behind weights is a neuron that counts spikes, and a named step may have many thresholds.
    if (
        part.kind == "opaque"
        or (part.kind == "encoder" and part.node.weights)
        or isinstance(part.key[0], str)
    ):
        return False
    bent = any(map(_is_nonlinear, formula.upstream(part.node)))
    return not bent and bool(part.end or not formula.nodes[-1].analog)


def _is_nonlinear(node: TapeNode) -> bool:
    if node.call is None or not node.parents:
        return False
    if node.call.name in CASTS:
        coarse = not node.value.is_floating_point() or node.value.element_size() == 1
        return coarse and node.parents[0].value.is_floating_point()
    # Adding a huge number rounds too.
    huge = node.call.name in SUMS and any(abs(n) >= 2**20 for n in items_in(node.call.operands, int | float))
    return node.call.name not in LINEAR or huge or bool(node.call.kwargs.get("rounding_mode"))


def _runs_through_time(formula: Formula) -> bool:
    """With a constant current, all steps of a neuron are one formula. Each step must stay a spike of its own."""
    suspects = list(filter(_is_nonlinear, formula.nodes))
    return len({node.key[0] for node in suspects}) < len(suspects) and any(
        earlier.key[0] == node.key[0] for node in suspects for earlier in formula.upstream(node)
    )
