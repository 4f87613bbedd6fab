"""The readings of a NIR graph: how the format's equations, or a library's importer, step it in time.

The libraries' readings follow snnTorch 1.0.0, SpikingJelly 2.0.0, Norse 1.1.0 and Sinabs 3.1.3.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from spikeproof.errors import InputError
from spikeproof.graph.nir.file import kind

Values = np.ndarray | float
NEURONS = ("Threshold", "I", "LI", "CubaLI", "IF", "LIF", "CubaLIF")


@dataclass(frozen=True)
class Filter:
    """y[t] = leak·y[t−1] + gain·x[t] + drift, from y = start."""

    leak: Values = 1.0
    gain: Values = 1.0
    drift: Values = 0.0
    start: Values = 0.0


@dataclass(frozen=True)
class FiringRule:
    """When a membrane fires, and what becomes of it."""

    threshold: Values
    reset: Values | None  # None subtracts the threshold
    rule: Literal["above", "reaching", "multiples"] = "above"
    floor: Values | None = None


@dataclass(frozen=True)
class Equations:
    """A neuron node in stepped time. Without `firing`, it puts out its membrane."""

    membrane: Filter
    firing: FiringRule | None = None
    synapse: Filter | None = None


@dataclass(frozen=True)
class Reading:
    """One way to run a graph. `equations` takes a neuron node and the step in seconds."""

    summary: str
    equations: Callable[[Any, float], Equations]
    dt: float = 1e-4
    fixed_dt: bool = False
    lacks: tuple[str, ...] = ()  # the node types that it cannot run
    cycles: Literal["resting", "zero", "refused"] = "resting"  # what a cycle feeds back into the first step
    joins: bool = True  # whether it can add up two branches that lead forward
    flatten_counts_batch: bool = False


def _format(node: Any, dt: float) -> Equations:
    """Forward Euler from zero. A step's input reaches the synapse, the membrane and the spike at once."""
    name = kind(node)
    if name == "Threshold":
        return Equations(Filter(leak=0.0), FiringRule(_wide(node.threshold), reset=0.0))
    firing = FiringRule(_wide(node.v_threshold), _wide(node.v_reset)) if name.endswith("IF") else None
    if name in ("I", "IF"):
        return Equations(Filter(gain=dt * _wide(node.r)), firing)
    if name in ("LI", "LIF"):
        return Equations(_euler(node.tau, node.r, node.v_leak, dt), firing)
    synapse = _euler(node.tau_syn, node.w_in, 0.0, dt)
    return Equations(_euler(node.tau_mem, node.r, node.v_leak, dt), firing, synapse)


def _subtract(node: Any, dt: float) -> Equations:
    return _with_firing(_format(node, dt), reset=None) if kind(node).endswith("IF") else _format(node, dt)


def _snntorch(node: Any, dt: float) -> Equations:
    equations = _with_firing(_format(node, dt), reset=0.0)
    _require(np.allclose(node.v_leak, 0), "v_leak = 0")
    _require(_uniform(node.v_threshold), "one threshold for all neurons")
    if equations.synapse:
        _require(np.allclose(equations.membrane.gain, 1), "r = tau_mem / dt")
    gain = (equations.synapse or equations.membrane).gain
    _require(np.allclose(gain, np.max(gain)), "the same gain for all neurons")
    return equations


def _spikingjelly(node: Any, dt: float) -> Equations:
    equations, name = _with_firing(_format(node, dt), rule="reaching"), kind(node)
    arrays = [value for value in vars(node).values() if isinstance(value, np.ndarray)]
    _require(all(map(_uniform, arrays)), "the same parameters for all neurons")
    whole_input = np.allclose(equations.membrane.gain, 1, rtol=1e-6)
    if name == "LIF":
        _require(np.all(node.tau > dt), "tau > dt")
        _require(whole_input or np.allclose(node.r, 1, rtol=1e-6), "r = 1 or r = tau / dt")
        _require(np.allclose(node.v_leak, node.v_reset), "v_leak = v_reset")
    else:
        _require(whole_input, "r = 1 / dt" if name == "IF" else "r = tau_mem / dt")
    if equations.synapse:
        _require(np.allclose(equations.synapse.gain, 1, rtol=1e-6), "w_in = tau_syn / dt")
        _require(np.allclose(node.v_leak, 0), "v_leak = 0")
    return replace(equations, membrane=replace(equations.membrane, start=_wide(node.v_reset)))


def _norse(node: Any, dt: float) -> Equations:
    firing = FiringRule(_wide(node.v_threshold), reset=0.0)
    if kind(node) == "IF":
        return Equations(Filter(), firing)
    rest = _wide(node.v_leak)
    if kind(node) == "LIF":
        return Equations(replace(_euler(node.tau, 1.0, rest, dt), start=rest), firing)
    membrane, synapse = _euler(node.tau_mem, node.r, rest, dt), _euler(node.tau_syn, node.w_in, rest, dt)
    return Equations(replace(membrane, start=rest), firing, replace(synapse, start=rest))


def _sinabs(node: Any, dt: float) -> Equations:
    membrane = Filter()
    if kind(node) != "IF":
        _require(np.all(node.v_leak == 0) and np.all(node.tau > 0), "v_leak = 0 and tau > 0")
        membrane = Filter(leak=np.exp(-1 / _wide(node.tau)))
    if kind(node) == "LI":
        _require(np.all(node.r == 1), "r = 1")
        return Equations(membrane)
    threshold = _wide(node.v_threshold)
    _require(np.all(threshold > 0), "thresholds above 0")
    return Equations(
        membrane, FiringRule(threshold, None, "multiples", -threshold if kind(node) == "IF" else None)
    )


def _euler(tau: Values, gain: Values, rest: Values, dt: float) -> Filter:
    """τ·dy/dt = rest − y + gain·x."""
    # A time constant of one step may lie just below dt, once it has been stored in float32.
    _require(np.all(tau >= dt * (1 - 1e-6)), f"time constants of at least dt = {dt:g}, not {np.min(tau):g}")
    share = dt / _wide(tau)
    return Filter(np.maximum(1 - share, 0), share * gain, share * rest)


def _with_firing(equations: Equations, **changes: Any) -> Equations:
    assert equations.firing
    return replace(equations, firing=replace(equations.firing, **changes))


def _wide(values: Values) -> np.ndarray:
    return np.asarray(values, dtype=np.float64)


def _uniform(values: np.ndarray) -> bool:
    return bool(np.min(values) == np.max(values))


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise InputError(f"it needs {what}")


_NO_LIBRARY = ("Scale", "Delay", "Threshold", "I", "CubaLI")

READINGS = {
    "nir": Reading(
        "The format's equations. A neuron fires above its threshold and resets to v_reset.", _format
    ),
    "subtract": Reading(
        "The format's equations, but a spike subtracts the threshold, which a file cannot say.", _subtract
    ),
    "snntorch": Reading(
        "Every reset is to zero, and dt is always 0.0001. Its importer cannot run IF nodes or cycles.",
        _snntorch,
        fixed_dt=True,
        lacks=(*_NO_LIBRARY, "LI", "IF"),
        cycles="refused",
        flatten_counts_batch=True,
    ),
    "spikingjelly": Reading(
        "A neuron fires on reaching its threshold, and starts at v_reset. A node's neurons must be alike.",
        _spikingjelly,
        lacks=(*_NO_LIBRARY, "LI"),
        cycles="zero",
    ),
    "norse": Reading(
        "IF and LIF ignore r, every reset is to zero, and a leaky neuron starts at v_leak.",
        _norse,
        dt=1e-3,
        lacks=(*_NO_LIBRARY, "LI", "Conv1d", "AvgPool2d"),
        cycles="zero",
        joins=False,
        flatten_counts_batch=True,
    ),
    "sinabs": Reading(
        "A neuron fires once for each threshold that its membrane holds, and subtracts them. It ignores r, "
        "tau counts steps, and the membrane of IF has a floor at minus the threshold.",
        _sinabs,
        dt=1.0,
        fixed_dt=True,
        lacks=(*_NO_LIBRARY, "Linear", "Conv1d", "AvgPool2d", "CubaLIF"),
        cycles="refused",
        joins=False,
    ),
}
LIBRARIES = ("snntorch", "spikingjelly", "norse", "sinabs")
