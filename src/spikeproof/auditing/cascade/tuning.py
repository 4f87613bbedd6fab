"""Finding the gradient that works best on the model at hand, by trial attacks on a few survivors."""

from dataclasses import replace

from torch import Tensor

from spikeproof.attacks.route import Route
from spikeproof.auditing.cascade.state import Cascade
from spikeproof.auditing.running.runner import CutShort, Outcome
from spikeproof.nn.gradients import ARCTAN, ASSG, PDSG, Rule

FIRST_SURROGATE = ARCTAN(6.0)
COARSE_FACTOR, FINE_FACTOR, MOST_MOVES = 2.5, 1.5, 8
TUNING_DRAWS = 4
LONG_RUN = 3  # Times the steps of a first trial.
NEAR = 1.0
FAR_FACTORS = (1 / 1000, 1 / 30, 30)
CLEARLY_WORSE = 0.15


class _Trials:
    """One attack on the same samples, from the same start, under each route that is asked about."""

    def __init__(self, cascade: Cascade, title: str, rows: Tensor, steps: int) -> None:
        self._cascade, self._rows = cascade, rows
        self._spec = replace(cascade.climb(steps), title=title, draws=TUNING_DRAWS)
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

    def walk(self, here: Route, factor: float) -> None:
        """Change the sharpness by `factor` for as long as that helps, in whichever direction it does."""
        if self.merit(here.sharpened(factor)) < self.merit(here):
            factor = 1 / factor
        for _ in range(MOST_MOVES):
            if self.merit(there := here.sharpened(factor)) <= self.merit(here):
                return
            here = there

    def best(self, rule: Rule) -> float:
        return max(self.merit(route) for route in self.outcomes if route.rule is rule)

    def close(self) -> list[Route]:
        """Enter the trials, and rank the routes. Of equals, the later one tried comes first."""
        ranked = sorted(self.outcomes, key=self.merit)[::-1]
        self._cascade.enter_trials(replace(self._spec, route=ranked[0]), list(self.outcomes.values()))
        return ranked


def tune(cascade: Cascade) -> None:
    """Find the best route, and then the best of each other kind."""
    findings, level = cascade.findings, cascade.level
    rows = cascade.worst.sure_survivors(level.tuning_samples)
    if not len(rows) or not cascade.threat.eps or not (findings.layers.swapped or len(findings.routes) > 1):
        return
    trials = _Trials(cascade, "tuning the gradient", rows, level.tuning_steps)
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
            cascade.note(
                f"All {tried} gradients that were tried gave the same result: swapping them had no effect."
            )
    kinds: dict[tuple[Rule | None, bool], Route] = {}
    for route in trials.close():
        kinds.setdefault((route.rule, route.straight_through), route)
    cascade.use_routes(*kinds.values())


def refine(cascade: Cascade) -> None:
    """Tune the sharpness again for long runs, which do best with a sharper surrogate than short ones."""
    worst, level, (best, *others) = cascade.worst, cascade.level, cascade.routes
    rows = worst.some(worst.survivors(NEAR), level.tuning_samples)
    if not len(rows) or best.sharpened(FINE_FACTOR) == best:
        return
    trials = _Trials(cascade, "tuning the sharpness", rows, LONG_RUN * level.tuning_steps)
    trials.merit(best)
    trials.walk(best._replace(detach_reset=cascade.model.may_detach_resets()), FINE_FACTOR)
    cascade.use_routes(trials.close()[0], *others)


def use_sparse_routes(cascade: Cascade) -> None:
    """Under l0 a trial costs as much as the attack, so both adaptive gradients are simply used in turn."""
    if cascade.findings.layers.swapped:
        cascade.use_routes(cascade.routes[0]._replace(gradient=PDSG()), cascade.routes[0])
    if cascade.draws:
        cascade.note(f"Gradients were averaged over {cascade.draws} draws. Under l0, more were not tried.")


def _find_sharpness(trials: _Trials, first: Route) -> None:
    trials.walk(first, COARSE_FACTOR)
    # Far from the membranes' scale all sharpnesses do alike, and the walk stalls. ASSG, which finds the
    # scale by itself, then does clearly better.
    adaptive = trials.best(ASSG)
    if trials.best(ARCTAN) < adaptive - CLEARLY_WORSE * abs(adaptive):
        trials.walk(max((first.sharpened(factor) for factor in FAR_FACTORS), key=trials.merit), COARSE_FACTOR)
