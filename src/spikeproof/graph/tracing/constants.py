"""The tensors of a forward pass that do not depend on the input: as they were when used, and how they came about."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from spikeproof.graph.layers import NotUnderstood


class _Recipe(NamedTuple):
    function: Callable[..., Any]
    given: tuple[tuple, dict[str, Any]]
    place: int  # among the function's results


class Constants:
    """Tensors are known by their id, which stays unique while they are held here."""

    def __init__(self) -> None:
        self._recipes: dict[
            int, tuple[Tensor, _Recipe | None]
        ] = {}  # None for a literal, such as zeros_like's
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}  # a copy, and what it was taken from
        self._copies: dict[Hashable, list[Tensor]] = {}
        self._names: dict[Hashable, int] = {}
        self._stale: set[int] = set()

    def note(
        self, result: Any, function: Callable[..., Any] | None, arguments: tuple, named: dict[str, Any]
    ) -> None:
        given = {id(leaf) for leaf in tree_leaves((arguments, named))}
        for place, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and id(tensor) not in given:
                self._recipes[id(tensor)] = tensor, function and _Recipe(function, (arguments, named), place)

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether the model had it before the pass."""
        return id(tensor) not in self._recipes

    def taken(self, tensor: Tensor) -> Tensor:
        """Its present values, on the CPU. A loop that computes a weight anew at each step gets one copy."""
        if type(tensor) not in (Tensor, nn.Parameter):
            raise NotUnderstood(f"reads a {type(tensor).__name__}, which may have arithmetic of its own")
        values, copies = tensor.detach().cpu(), self._copies.setdefault(self._name(tensor), [])
        for copy in copies:
            if _same(copy, values):
                return copy
        copies.append(values.clone())
        self._origins[id(copies[-1])] = copies[-1], tensor
        return copies[-1]

    def derive(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)` on what was taken, in a way that can be repeated when the weights have changed."""
        result = function(*arguments)
        self.note(result, function, arguments, {})
        return self.taken(result) if isinstance(result, Tensor) else result

    def sources(self, tensor: Tensor) -> set[int]:
        """The ids of the stored tensors that it was computed from."""
        tensor = self._origin(tensor)
        if self.is_stored(tensor):
            return {id(tensor)}
        _, recipe = self._recipes[id(tensor)]
        given = tree_leaves(recipe.given) if recipe else []
        return {source for leaf in given if isinstance(leaf, Tensor) for source in self.sources(leaf)}

    def was_taken(self, tensor: Tensor) -> bool:
        return id(tensor) in self._origins

    def settled(self, copy: Tensor, device: torch.device) -> Tensor:
        """After the pass: the model's own tensor if the copy still equals it, and else the copy on `device`."""
        if not self.was_taken(copy):
            return copy.to(device)
        origin, lasts = self._origin(copy), _same(copy, self.recompute(copy).detach().cpu())
        if lasts and self.is_stored(origin):
            return origin
        moved = copy.to(device)
        self._origins[id(moved)] = moved, origin
        self._stale |= set() if lasts else {id(moved)}
        return moved

    def recompute(self, tensor: Tensor) -> Tensor:
        """Its value for the model's present weights, differentiable with respect to them."""
        if id(tensor) in self._stale:
            raise NotUnderstood(
                "The model changes a weight in place while it runs, so no gradient can reach it through the bounds. "
                "Compute the changed weight as a new tensor."
            )
        tensor = self._origin(tensor)
        _, recipe = self._recipes.get(id(tensor), (None, None))
        if recipe is None:
            return tensor
        arguments, named = tree_map_only(Tensor, self.recompute, recipe.given)
        return tree_leaves(recipe.function(*arguments, **named))[recipe.place]

    def _origin(self, tensor: Tensor) -> Tensor:
        return self._origins[id(tensor)][1] if self.was_taken(tensor) else tensor

    def _name(self, tensor: Tensor) -> int:
        """One number for all tensors that were computed in one way from the same stored ones."""
        tensor = self._origin(tensor)
        if self.is_stored(tensor):
            return id(tensor)
        if id(tensor) not in self._names:
            _, recipe = self._recipes[id(tensor)]
            way = recipe and (
                recipe.function,
                repr(tree_map_only(Tensor, self._name, recipe.given)),
                recipe.place,
            )
            self._names[id(tensor)] = self._names.setdefault(way, id(tensor))
        return self._names[id(tensor)]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)
