"""The readings of a NIR graph: how the format's equations, or a library, step it in time.

The libraries' readings follow snnTorch 1.0.0, SpikingJelly 2.0.0, Norse 1.1.0, Sinabs 3.1.3 and Rockpool 3.1.0.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from spikeproof.errors import InputError, look_up
from spikeproof.graph.membranes import as_tensor, everywhere
from spikeproof.graph.nir.file import FlatGraph, kind
from spikeproof.nn.step import Neuron, Number, integrator

NEURONS = ("Threshold", "I", "LI", "CubaLI", "IF", "LIF", "CubaLIF")
DT = 1e-4  # that of NIR's paper, and the only step that snnTorch reads
CLOSE = 1e-6  # the share by which storing numbers in float32 may move their product


class Parameters:
    """A neuron node's arrays in float64, without leading axes of length one. `tau` is that of the membrane."""

    def __init__(self, node: Any) -> None:
        self.node, self.kind = node, kind(node)

    def __getattr__(self, name: str) -> Tensor:
        name = "tau_mem" if name == "tau" and self.kind.startswith("Cuba") else name
        values = np.array(getattr(self.node, name), dtype=np.float64)
        return torch.from_numpy(values.reshape(without_leading_ones(values.shape)))


@dataclass(frozen=True)
class Reading:
    """One way to run a graph. `neuron` takes a neuron node and the step in seconds."""

    summary: str
    neuron: Callable[[Parameters, float], Neuron]
    dt: float = DT
    fixed_dt: bool = False
    # The node types that a library cannot run. None pads a sum pool, or takes groups or stacked matrices.
    lacks: tuple[str, ...] = ()
    cycles: Literal["resting", "zero", "refused"] = "resting"  # what a cycle feeds back into the first step
    joins: bool = True  # whether it can add up two branches that lead forward
    flatten_counts_batch: bool = False


def choose_reading(
    file: FlatGraph, name: str | None, dt: float | None, stored_dt: float | None
) -> tuple[str, float]:
    """The reading and the step, where the time constants show that Rockpool or Norse wrote them its own way."""
    leaky = [Parameters(node) for node in file.nodes.values() if kind(node) in ("LI", "LIF", "CubaLIF")]
    if name in (None, "rockpool") and (
        step := _step_of_rockpool(leaky, dt) or _step_of_rockpool(leaky, None)
    ):
        if dt not in (None, step):
            raise InputError(
                f"The file has r as Rockpool writes it for dt = {step:g}. Leave --dt out, or give a "
                "--reading other than rockpool."
            )
        return "rockpool", step
    if (
        name == "norse"
        and not stored_dt
        and dt in (None, READINGS[name].dt)
        and leaky
        and all(map(_is_scaled_by_norse, leaky))
    ):
        name = "norse-export"
    reading = look_up("reading", name := name or "nir", READINGS)
    if reading.fixed_dt and dt not in (None, reading.dt):
        raise InputError(f"The reading {name} has no choice of dt. Leave --dt out.")
    return name, reading.dt if reading.fixed_dt else dt or stored_dt or reading.dt


def without_leading_ones(shape: Iterable[int]) -> tuple[int, ...]:
    sizes = [int(size) for size in shape]
    while len(sizes) > 1 and sizes[0] == 1:
        del sizes[0]
    return tuple(sizes)


def _format(node: Parameters, dt: float) -> Neuron:
    """Forward Euler from zero. A step's input reaches the synapse, the membrane and the spike at once."""
    if node.kind == "Threshold":
        return Neuron(0.0, node.threshold, True, strict=True)
    if node.kind in ("I", "IF"):
        return _firing(node, integrator(gain=dt * node.r))
    synapse = _euler(node.tau_syn, node.w_in, 0.0, dt) if node.kind.startswith("Cuba") else None
    return _firing(node, _euler(node.tau, node.r, node.v_leak, dt)._replace(synapse=synapse))


def _subtract(node: Parameters, dt: float) -> Neuron:
    neuron = _format(node, dt)
    return neuron._replace(hard_reset=False, reset_value=None) if node.kind.endswith("IF") else neuron


def _multiples(node: Parameters, dt: float) -> Neuron:
    return _several_spikes(node, _format(node, dt))


def _snntorch(node: Parameters, dt: float) -> Neuron:
    def decaying(tau: Tensor, gain: Tensor) -> Neuron:
        # It writes a learnt β as it is, so τ may be negative or infinite, and clamps β when it runs.
        return integrator((1 - dt / tau).clamp(0, 1), torch.where(tau.isinf(), 1.0, gain * dt / tau))

    synapse = decaying(node.tau_syn, node.w_in) if node.kind == "CubaLIF" else None
    neuron = _firing(node, decaying(node.tau, node.r)._replace(synapse=synapse))
    _require(_close(node.v_leak, 0), "v_leak = 0")
    _require(_uniform(node.v_threshold), "one threshold for all neurons")
    _require(not synapse or _close(neuron.gain, 1), "r = tau_mem / dt")
    gain = torch.as_tensor((synapse or neuron).gain)
    _require(_close(gain, gain.max()), "the same gain for all neurons")
    return neuron._replace(reset_value=None)


def _spikingjelly(node: Parameters, dt: float) -> Neuron:
    neuron = _format(node, dt)
    arrays = [value for value in vars(node.node).values() if isinstance(value, np.ndarray)]
    _require(all(map(_uniform, arrays)), "the same parameters for all neurons")
    if node.kind == "LIF":
        _require(node.tau > dt, "tau > dt")
        _require(_close(neuron.gain, 1) or _close(node.r, 1), "r = 1 or r = tau / dt")
        _require(_close(node.v_leak, node.v_reset), "v_leak = v_reset")
    else:
        _require(_close(neuron.gain, 1), "r = 1 / dt" if node.kind == "IF" else "r = tau_mem / dt")
    if neuron.synapse:
        _require(_close(neuron.synapse.gain, 1), "w_in = tau_syn / dt")
        _require(_close(node.v_leak, 0), "v_leak = 0")
    return neuron._replace(strict=False, initial=node.v_reset)


def _norse(node: Parameters, dt: float) -> Neuron:
    if node.kind == "IF":
        return _firing(node, integrator())._replace(reset_value=None)
    rest, synapse = node.v_leak, None
    if node.kind == "CubaLIF":
        synapse = _euler(node.tau_syn, node.w_in, rest, dt)._replace(initial=rest)
    membrane = _euler(node.tau, node.r if synapse else 1.0, rest, dt)
    return _firing(node, membrane)._replace(reset_value=None, initial=rest, synapse=synapse)


def _norse_export(node: Parameters, dt: float) -> Neuron:
    """The cell that Norse wrote. It stores dt·τ for τ, and the synapse of `LIFCell` takes its input whole."""
    neuron = _norse(node, dt * dt)
    return neuron._replace(synapse=neuron.synapse and integrator(neuron.synapse.leak))


def _is_scaled_by_norse(node: Parameters) -> bool:
    """Its importer would multiply the membrane by −9 or more at each step, so nobody means that."""
    return everywhere(node.tau < DT) and everywhere(node.r == 1)


def _sinabs(node: Parameters, dt: float) -> Neuron:
    if node.kind == "IF":
        return _several_spikes(node, integrator())._replace(floor=-node.v_threshold)
    _require(everywhere(node.v_leak == 0) and everywhere(node.tau > 0), "v_leak = 0 and tau > 0")
    _require(node.kind != "LI" or node.r == 1, "r = 1")
    return _several_spikes(node, integrator((-1 / node.tau).exp()))


def _rockpool(node: Parameters, dt: float) -> Neuron:
    _require(_fits_rockpool(node, dt), f"r = tau·exp(−dt / tau) / dt, as Rockpool writes it for dt = {dt:g}")
    leak = (-dt / node.tau).exp()
    if node.kind == "LI":
        return integrator(leak, leak)
    neuron = _several_spikes(node, integrator(leak, drift=node.v_leak))
    if node.kind == "LIF":
        return neuron
    decay = (-dt / node.tau_syn).exp()
    return neuron._replace(synapse=integrator(decay, decay))


def _fits_rockpool(node: Parameters, dt: float) -> bool:
    return _close(node.r * dt / node.tau * (dt / node.tau).exp(), 1)


def _step_of_rockpool(leaky: list[Parameters], dt: float | None) -> float | None:
    """`dt`, or else a step of up to three digits, if each node has the r that Rockpool writes for it."""
    if not leaky or not all(everywhere(node.r > 0) and everywhere(node.tau > 0) for node in leaky):
        return None
    tau, r = (float(values.flatten()[0]) for values in (leaky[0].tau, leaky[0].r))
    share = math.log1p(1 / r)
    for _ in range(8):  # Newton's steps towards share·exp(share) = 1 / r
        share = (share * share + math.exp(-share) / r) / (1 + share)
    step = dt or float(f"{share * tau:.3g}")
    # Where τ is thousands of steps, that r is as good as τ / dt, which other libraries write.
    return step if share > 1e-4 and all(_fits_rockpool(node, step) for node in leaky) else None


def _euler(tau: Tensor, gain: Number, rest: Number, dt: float) -> Neuron:
    """τ·dy/dt = rest − y + gain·x."""
    _require(
        (tau >= dt * (1 - CLOSE)) & tau.isfinite(),
        f"finite time constants of at least dt = {dt:g}, and has {tau.min():g} to {tau.max():g}. Give a "
        "shorter --dt, or --reading norse or --reading snntorch if that library wrote the file",
    )
    share = torch.where(tau <= dt * (1 + CLOSE), 1.0, dt / tau)
    return integrator(1 - share, share * gain, share * rest)


def _firing(node: Parameters, membrane: Neuron) -> Neuron:
    if not node.kind.endswith("IF"):
        return membrane
    return membrane._replace(
        most_spikes=1, threshold=node.v_threshold, hard_reset=True, reset_value=node.v_reset, strict=True
    )


def _several_spikes(node: Parameters, membrane: Neuron) -> Neuron:
    if not node.kind.endswith("IF"):
        return membrane
    _require(node.v_threshold > 0, "thresholds above 0")
    return membrane._replace(
        most_spikes=math.inf, threshold=node.v_threshold, hard_reset=False, reset_value=None, strict=False
    )


def _close(values: Number, wanted: Number) -> bool:
    return torch.allclose(as_tensor(values), as_tensor(wanted), rtol=CLOSE)


def _uniform(values: np.ndarray | Tensor) -> bool:
    return bool(values.min() == values.max())


def _require(holds: Tensor | bool, what: str) -> None:
    if not everywhere(holds):
        raise InputError(f"it needs {what}")


_NO_LIBRARY = ("Scale", "Delay", "Threshold", "I", "CubaLI")

READINGS = {
    "nir": Reading(
        "The format's equations. A neuron fires above its threshold and resets to v_reset.", _format
    ),
    "subtract": Reading("As `nir`, but a spike subtracts the threshold, which a file cannot say.", _subtract),
    "multiples": Reading("As `subtract`, with a spike for each threshold that a membrane holds.", _multiples),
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
    "norse-export": Reading(
        "The cells that Norse exported, with τ stored times dt. `norse` turns to it where each τ is below 0.0001.",
        _norse_export,
        dt=1e-3,
        lacks=_NO_LIBRARY,
        cycles="zero",
    ),
    "sinabs": Reading(
        "As `multiples`, but r is ignored, tau counts steps, and IF has a floor at minus the threshold.",
        _sinabs,
        dt=1.0,
        fixed_dt=True,
        lacks=(*_NO_LIBRARY, "Linear", "Conv1d", "AvgPool2d", "CubaLIF"),
        cycles="refused",
        joins=False,
    ),
    "rockpool": Reading(
        "As `multiples`, with exact decays and whole inputs. The default where r shows that Rockpool wrote the file.",
        _rockpool,
        dt=1e-3,
        lacks=(*_NO_LIBRARY, "IF", "Conv1d", "Conv2d", "SumPool2d", "AvgPool2d", "Flatten"),
        cycles="refused",
    ),
}
LIBRARIES = ("snntorch", "spikingjelly", "norse", "sinabs")  # whose importers an export is checked for
