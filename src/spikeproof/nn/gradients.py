"""The rules for a spike's backward pass, and swapping them from outside a model.

Text such as "arctan:10" becomes a `SpikeGradient` once, in `parse_gradient`. Whatever has to be known about
a rule is a field of its entry in `RULES`.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import mul

from torch import Tensor, nn

from spikeproof.errors import InputError, look_up
from spikeproof.nn import surrogates
from spikeproof.nn.adaptive import DistanceStatistics, MembraneSpread, sharpened_share
from spikeproof.nn.modes import assigned, hooked, modules_of
from spikeproof.nn.surrogates import Slope


@dataclass(frozen=True)
class Rule:
    """A kind of backward pass. In `summary`, d is membrane minus threshold and λ is the leak factor."""

    name: str
    summary: str
    shape: Callable[[Tensor, Tensor | float], Tensor] = surrogates.triangle
    default: float | None = None  # None for a rule that takes no setting.
    limit: float = 1e12  # The setting lies between 0 and this.
    adaptive: bool = False  # The slope follows statistics of the membranes.
    batch_dependent: bool = False  # Those statistics are taken over the batch.
    rate_based: bool = False  # It needs all of a neuron's steps at once, and has no path through time.
    sharpen: Callable[[float, float], float] | None = None  # (setting, factor) -> setting, for tuning.

    def __call__(self, setting: float | None = None) -> "SpikeGradient":
        return SpikeGradient(self.name, self.default if setting is None else setting)


TRIANGLE = Rule("triangle", "Through time, with the slope max(0, γ − |d|)/γ².", default=1.0)
SIGMOID = Rule("sigmoid", "Through time, with the slope a·σ(ad)·(1 − σ(ad)).", surrogates.sigmoid, 4.0)
ARCTAN = Rule(
    "arctan",
    "Through time, with the slope (a/2)/(1 + (πad/2)²). Attacks do best with it far sharper, at about 10.",
    surrogates.arctan,
    2.0,
    sharpen=mul,
)
RECTANGLE = Rule("rectangle", "Through time, with the slope 1/w where |d| < w/2.", surrogates.rectangle, 1.0)
BPTR = Rule("bptr", "1 for a neuron that fired at all, and otherwise 0 (Ding et al. 2022).", rate_based=True)
RGA = Rule(
    "rga",
    "A slope by the mean current over the threshold: 0.2 from 0 to 1 − λ, (0.8 + 0.2λ)/(1 + λ) from there to "
    '2, and otherwise 0 (Bu et al. 2023). Several code bases call this "bptr".',
    rate_based=True,
)
HART = Rule(
    "hart",
    "Triangle slopes with no path through the membrane, averaged over time (Hao et al. 2024).",
    default=1.0,
    rate_based=True,
)
PDSG = Rule(
    "pdsg",
    "A normal density centred σ/2 above the threshold, where σ is the deviation of the channel's membranes "
    "(Lun et al. 2025). It is the one gradient that depends on the batch.",
    surrogates.shifted_gaussian,
    adaptive=True,
    batch_dependent=True,
)
ASSG = Rule(
    "assg",
    "An arctan whose sharpness, for each sample, neuron and step, is (2/π)·tan(πA/2)/(M + 1.5D + 10⁻⁴). M and D "
    "are the mean and deviation of |d|, updated at the rate 0.1 from 1 and 0 (Wang et al., arXiv 2512.22522).",
    surrogates.arctan,
    0.85,
    limit=1.0,
    adaptive=True,
    sharpen=sharpened_share,
)
RULES = {rule.name: rule for rule in (TRIANGLE, SIGMOID, ARCTAN, RECTANGLE, BPTR, RGA, HART, PDSG, ASSG)}


@dataclass(frozen=True)
class SpikeGradient:
    """A rule and its setting: a width (triangle, rectangle, hart), a sharpness, or ASSG's share A."""

    name: str
    setting: float | None = None

    def __str__(self) -> str:
        return self.name if self.setting is None else f"{self.name}:{self.setting!r}".removesuffix(".0")

    @property
    def rule(self) -> Rule:
        return RULES[self.name]

    def sharpened(self, factor: float) -> "SpikeGradient":
        """This gradient, `factor` times as sharp. A rule that an audit does not tune stays as it is."""
        if self.rule.sharpen is None or self.setting is None:
            return self
        # Three digits, so that the record names exactly the gradient that ran.
        return replace(self, setting=float(f"{self.rule.sharpen(self.setting, factor):.3g}"))

    @property
    def adaptive(self) -> bool:
        return self.rule.adaptive

    @property
    def rate_based(self) -> bool:
        return self.rule.rate_based


def parse_gradient(text: str | SpikeGradient) -> SpikeGradient:
    """Read `name` or `name:setting`, such as "arctan:10"."""
    if isinstance(text, SpikeGradient):
        return text
    name, colon, number = (part.strip() for part in str(text).partition(":"))
    rule = look_up("spike gradient", name, RULES)
    if not colon:
        return rule()
    if rule.default is None:
        raise InputError(f"The spike gradient {text!r} has a setting, but {name} takes none. Write {name!r}.")
    try:
        setting = float(number)
    except ValueError:
        setting = math.nan
    if not 0 < setting < rule.limit:
        expected = (
            "a number between 0 and 1" if rule.limit == 1 else f"a positive number below {rule.limit:g}"
        )
        raise InputError(f"The spike gradient {text!r} needs {expected} after the colon, as in '{rule()}'.")
    return rule(setting)


class GradientRun:
    """One attack run's use of a rule, with the statistics that an adaptive rule gathers on the way.

    Statistics are kept per layer, per call of that layer within a pass, and per sample.
    """

    def __init__(self, gradient: str | SpikeGradient) -> None:
        self.gradient = parse_gradient(gradient)
        self.updating = True
        self._calls: Counter[Hashable] = Counter()
        self._distances: dict[Hashable, DistanceStatistics] = {}
        self._spreads: dict[Hashable, MembraneSpread] = {}

    def begin_pass(self, update: bool = True) -> None:
        """Call before each forward pass. Without `update` the pass only reads ASSG's statistics."""
        self.updating = update
        self._calls.clear()
        self._spreads.clear()

    def keep(self, rows: Tensor) -> None:
        """Between passes: the batch becomes its own `rows` (indices or a mask)."""
        for statistics in self._distances.values():
            statistics.keep(rows)

    def restart(self, rows: Tensor) -> None:
        """New samples take the places `rows` (indices or a mask)."""
        for statistics in self._distances.values():
            statistics.restart(rows)

    def tensors(self, samples: int) -> list[Tensor]:
        """Views of all of ASSG's statistics for the first `samples` samples, in the order of the calls."""
        return [
            tensor.narrow(kept.sample_axis, 0, samples)
            for kept in self._distances.values()
            for tensor in (kept.mean, kept.deviation)
        ]

    @property
    def tracked(self) -> int:
        """For how many calls of layers there are such statistics. There are none before the first pass."""
        return len(self._distances)

    def statistics(
        self, layer_key: Hashable, like: Tensor, sample_axis: int, coarse: bool = False
    ) -> DistanceStatistics:
        """ASSG's statistics for the layer's next call, whose membranes have the shape of `like`."""
        key = (layer_key, self._calls[layer_key])
        self._calls[layer_key] += 1
        if key not in self._distances or self._distances[key].mean.shape != like.shape:
            self._distances[key] = DistanceStatistics(like, sample_axis, coarse)
        return self._distances[key]

    def surrogate(self, layer_key: Hashable, distance: Tensor, sample_axis: int) -> Slope:
        """The slope for one call of a layer. distance: [N, ...] (axis 0) or [T, N, ...] (axis 1)."""
        rule, setting = self.gradient.rule, self.gradient.setting or 1.0
        if rule is ASSG:
            statistics = self.statistics(layer_key, distance, sample_axis)
            if self.updating:
                statistics.update(distance.detach())
            return Slope(rule.shape, statistics.sharpness(setting))
        if rule is PDSG:
            spread = self._spreads.setdefault(layer_key, MembraneSpread())
            return Slope(rule.shape, spread.after(distance.detach(), sample_axis))
        return Slope(rule.shape, setting)

    def slope(self, layer_key: Hashable, distance: Tensor, sample_axis: int) -> Tensor:
        """d spike / d membrane for one call of another library's neuron."""
        if self.gradient.rate_based:
            raise InputError(
                f"The spike gradient {self.gradient} needs all of a neuron's steps at once, so it works on "
                "spikeproof.nn.LIF and on library neurons of known leak and threshold, and not on a lone step "
                "function. Use a surrogate, pdsg or assg with this model."
            )
        return self.surrogate(layer_key, distance, sample_axis).at(distance)


class SpikingLayer(nn.Module):
    """A layer whose backward pass `swapped_layers` reaches."""

    def __init__(self, surrogate: str | SpikeGradient) -> None:
        super().__init__()
        self.surrogate = parse_gradient(surrogate)
        self.swapped: GradientRun | None = None

    @property
    def gradient(self) -> SpikeGradient:
        """The rule in force."""
        return self.surrogate if self.swapped is None else self.swapped.gradient

    @property
    def fusable(self) -> bool:
        """Whether the fused kernels can express this layer under the rule in force."""
        return False

    def gradient_run(self) -> GradientRun:
        return GradientRun(self.surrogate) if self.swapped is None else self.swapped


@contextmanager
def swapped_layers(model: nn.Module, gradient: str | SpikeGradient | GradientRun) -> Iterator[GradientRun]:
    """Change the backward pass of every `SpikingLayer` in `model` for forward passes made within the block.

    The forward pass stays the same, bit for bit. Given a `GradientRun`, the caller begins each pass;
    otherwise each call of `model` is one pass, and the statistics last as long as the block.
    """
    run = gradient if isinstance(gradient, GradientRun) else GradientRun(gradient)
    begins_passes = run is not gradient and run.gradient.adaptive
    with (
        hooked([model] if begins_passes else [], lambda *_: run.begin_pass()),
        assigned(modules_of(model, SpikingLayer), "swapped", run),
    ):
        yield run
