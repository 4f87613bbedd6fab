"""Reading off which of a foreign model's neurons fire, for `spikeproof diagnose`."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from spikeproof.adapters.foreign.backward.surrogates import DEFAULT_GRADIENT, Rewiring
from spikeproof.adapters.foreign.detection.layers import FoundLayer, SpikeMap
from spikeproof.adapters.foreign.detection.thresholds import FALLING
from spikeproof.adapters.foreign.intercept import Key
from spikeproof.adapters.foreign.probe import Probe
from spikeproof.nn.gradients import GradientRun


@torch.enable_grad()
def fired(probe: Probe, x: Tensor) -> dict[str, Tensor]:
    """[T, N, neurons] for each layer in reach: where a single step is positive, or a staircase is not zero."""
    spike_map, steps = probe.spike_map, defaultdict[FoundLayer, list[Tensor]](list)

    def note(key: Key, values: Tensor, _: Tensor) -> None:
        spike = spike_map.spikes[key]
        # A detach idiom leaves rounding errors.
        active = values.abs() > 1e-5 * values.abs().max() if spike.start else values > 0
        active = spike.axis.time_first(active)
        steps[spike.layer].append(active.reshape(*active.shape[:2], -1))

    run = GradientRun(DEFAULT_GRADIENT)
    rewiring = Rewiring(spike_map, run, probe.passes_through, probe.opens_cuts, on_spikes=note)
    probe.passes.rewired(x.detach().requires_grad_(), rewiring)
    return {name: torch.cat(steps[layer]) for layer, name in _names(spike_map).items() if layer in steps}


def caveats(spike_map: SpikeMap) -> Iterator[str]:
    if spike_map.unreached:
        yield f"These layers are out of reach, and have no firing rate: {'; '.join(spike_map.unreached[:5])}."
    names, spikes = _names(spike_map), spike_map.spikes.items()
    below = {names[s.layer] for (site, _), s in spikes if isinstance(site, tuple) and site[0] in FALLING}
    if below:
        yield f"These layers compare with < or ≤, and count as firing where that holds: {', '.join(sorted(below))}."


def _names(spike_map: SpikeMap) -> dict[FoundLayer, str]:
    """One module may hold several layers, which are then numbered."""
    layers = [layer for layer in spike_map.layers if layer not in spike_map.obstacles]
    counts, seen, names = Counter(layer.module for layer in layers), Counter[str](), {}
    for layer in layers:
        seen[layer.module] += 1
        number = f" (layer {seen[layer.module]})" if counts[layer.module] > 1 else ""
        names[layer] = f"{layer.module or 'model'}{number}"
    return names
