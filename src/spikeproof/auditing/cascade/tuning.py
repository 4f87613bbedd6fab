"""Finding the gradient that works best on the model at hand, by trial attacks on a few survivors."""

from dataclasses import replace

from torch import Tensor

from spikeproof.attacks.route import Route
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.running.runner import CutShort, Outcome
from spikeproof.nn.gradients import ARCTAN, ASSG, Rule

FIRST_SURROGATE = ARCTAN(6.0)
COARSE_FACTOR, MOST_MOVES = 2.5, 8
TRIAL_DRAWS = 2  # For each gradient of a trial on a randomized model.
FAR_FACTORS = (1 / 1000, 1 / 30, 30)
CLEARLY_WORSE = 0.15
# The peak may lie further on while the sharpest arctan so far gets this share of the best one's gain.
LEVEL_GROUND, MOST_LEAPS = 0.9, 4
TITLE = "tuning the gradient"
# A long race gains most from an arctan that it can sharpen far, which takes a detached reset. A short trial
# credits one with this much more gain.
ARCTAN_CREDIT = 0.08


class _Trials:
    """One attack on the same samples, from the same start, under each route that is asked about."""

    def __init__(self, cascade: Cascade, rows: Tensor, steps: int) -> None:
        self._cascade, self._rows = cascade, rows
        self._spec = replace(cascade.search(steps), title=TITLE, draws=TRIAL_DRAWS)
        self.outcomes: dict[Route, Outcome] = {}

    def merit(self, route: Route) -> float:
        if route not in self.outcomes:
            try:
                self.outcomes[route] = self._cascade.run(replace(self._spec, route=route), self._rows, None)
            except CutShort:
                if self.outcomes:
                    self.close()
                raise
        danger = self.outcomes[route].danger
        # An attack stops once a sample falls, so how far past the boundary it got says nothing.
        return float((danger if self._cascade.findings.randomized else danger.clamp_max(0)).mean())

    def gain(self, route: Route) -> float:
        return max(self.merit(route) - float(self._cascade.worst.clean.danger[self._rows].mean()), 0)

    def walk(self, here: Route, factor: float) -> None:
        """Change the sharpness by `factor` for as long as that helps, in whichever direction it does."""
        if self.merit(here.sharpened(factor)) < self.merit(here):
            factor = 1 / factor
        for _ in range(MOST_MOVES):
            if self.merit(there := here.sharpened(factor)) <= self.merit(here):
                return
            here = there

    def best(self, rule: Rule) -> Route:
        return max((route for route in self.outcomes if route.rule is rule), key=self.merit)

    def peak_near(self, route: Route) -> Route:
        """The top of the parabola through an arctan's merit and its neighbours'. It evens out the trials' noise."""
        sides = route.sharpened(1 / COARSE_FACTOR), route.sharpened(COARSE_FACTOR)
        if route.rule is not ARCTAN or not all(side in self.outcomes for side in sides):
            return route
        below, above = (self.merit(route) - self.merit(side) for side in sides)
        if min(below, above) < 0 or not below + above > 0:
            return route
        return route.sharpened(COARSE_FACTOR ** ((below - above) / (below + above) / 2))

    def close(self) -> list[Route]:
        """Enter the trials, and rank the routes. Of equals, the later one tried comes first."""

        def promise(route: Route) -> float:
            suits = route.rule is ARCTAN and route.detach_reset == self._cascade.model.may_detach_resets()
            return self.merit(route) + ARCTAN_CREDIT * suits * self.gain(route)

        ranked = sorted(self.outcomes, key=promise)[::-1]
        self._cascade.enter_trials(replace(self._spec, route=ranked[0]), list(self.outcomes.values()))
        return ranked


def tune(cascade: Cascade) -> None:
    """Find the best route, and then the best of each other kind."""
    findings, level = cascade.findings, cascade.level
    rows = cascade.worst.sure_survivors(level.tuning_samples)
    if not len(rows) or not cascade.threat.eps or not (findings.layers.swapped or len(findings.routes) > 1):
        return
    trials = _Trials(cascade, rows, level.tuning_steps)
    through = max(findings.routes[::-1], key=trials.merit).straight_through
    if findings.layers.swapped:
        # A swap may misread an unusual neuron, so the model's own gradient always competes, untouched.
        trials.merit(Route(None, through))
        # A sharp surrogate does better without the path through the reset, so that is tried first.
        detach = cascade.model.may_detach_resets()
        for gradient in level.tuning_gradients:
            trials.merit(Route(gradient, through, detach))
        _find_sharpness(trials, Route(FIRST_SURROGATE, through, detach))
        trials.merit(max(trials.outcomes, key=trials.merit)._replace(detach_reset=False))
        first, *others = trials.outcomes.values()
        if first.correct.any() and all(first.danger.equal(other.danger) for other in others):
            tried = len(trials.outcomes)
            cascade.notes.append(
                f"All {tried} gradients that were tried gave the same result: swapping them had no effect."
            )
    kinds: dict[tuple[Rule | None, bool], Route] = {}
    for route in trials.close():
        kinds.setdefault((route.rule, route.straight_through), route)
    cascade.routes = tuple(map(trials.peak_near, kinds.values()))


def tune_again(cascade: Cascade) -> None:
    """Samples that fall to any gradient cannot tell which is best. If most did, try the survivors of the opening."""
    tried = [entry.outcome for entry in cascade.entries if entry.spec.title == TITLE]
    if tried and tried[0].correct.mean() < 0.5:
        tune(cascade)


def _find_sharpness(trials: _Trials, first: Route) -> None:
    trials.walk(first, COARSE_FACTOR)
    # Far from the membranes' scale all sharpnesses do alike, and the walk stalls. ASSG, which finds the
    # scale by itself, then does clearly better.
    adaptive = trials.merit(trials.best(ASSG))
    if trials.merit(trials.best(ARCTAN)) < adaptive - CLEARLY_WORSE * abs(adaptive):
        trials.walk(max((first.sharpened(factor) for factor in FAR_FACTORS), key=trials.merit), COARSE_FACTOR)
    else:
        _cross_level_ground(trials)


def _cross_level_ground(trials: _Trials) -> None:
    """A short trial ends before ASSG has come down to small membranes, so look for their scale by leaps."""
    start = trials.best(ARCTAN)
    sharper = start.sharpened(COARSE_FACTOR)
    for _ in range(MOST_LEAPS if trials.outcomes[start].correct.any() else 0):
        if trials.gain(sharper) < LEVEL_GROUND * trials.gain(trials.best(ARCTAN)):
            break
        sharper = sharper.sharpened(COARSE_FACTOR**2)
    if trials.best(ARCTAN) != start:
        trials.walk(trials.best(ARCTAN), COARSE_FACTOR)
