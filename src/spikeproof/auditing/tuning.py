"""Finding the gradient that works best on the model at hand, by trial attacks on a few survivors."""

from dataclasses import replace

from torch import Tensor

from spikeproof.auditing.campaign import Campaign
from spikeproof.auditing.ledger import Outcome
from spikeproof.auditing.steps import Route, read_gradient

FIRST_SURROGATE = "arctan:6"
COARSE_FACTOR, FINE_FACTOR, MOST_MOVES = 2.5, 1.5, 8
TUNING_DRAWS = 4
LONG_RUN = 3  # Times the steps of a first trial.
NEAR = 1.0
FAR_FACTORS = (1 / 1000, 1 / 30, 30)
CLEARLY_WORSE = 0.15


class _Trials:
    """One attack on the same samples, from the same start, under each route that is asked about."""

    def __init__(self, campaign: Campaign, name: str, rows: Tensor, steps: int) -> None:
        self._campaign, self._rows = campaign, rows
        self._step = replace(campaign.climb(steps), name=name, draws=TUNING_DRAWS)
        self.outcomes: dict[Route, Outcome] = {}

    def merit(self, route: Route) -> float:
        campaign = self._campaign
        if route not in self.outcomes:
            self.outcomes[route] = campaign.runner.run(
                replace(self._step, route=route), self._rows, campaign.threat
            )
        danger = self.outcomes[route].danger
        # An attack stops once a sample falls, so how far past the boundary it got says nothing.
        return float((danger if campaign.findings.randomized else danger.clamp_max(0)).mean())

    def walk(self, here: Route, factor: float) -> None:
        """Change the sharpness by `factor` for as long as that helps, in whichever direction it does."""
        if self.merit(here.sharpened(factor)) < self.merit(here):
            factor = 1 / factor
        for _ in range(MOST_MOVES):
            if self.merit(there := here.sharpened(factor)) <= self.merit(here):
                return
            here = there

    def best(self, rule: str) -> Route:
        return max((route for route in self.outcomes if route.rule == rule), key=self.merit)

    def close(self) -> list[Route]:
        """Record the trials, and rank the routes. Of equals, the later one tried comes first."""
        ranked = sorted(self.outcomes, key=self.merit)[::-1]
        self._campaign.record(replace(self._step, route=ranked[0]), list(self.outcomes.values()), "cascade")
        return ranked


def tune(campaign: Campaign) -> list[Route]:
    """The best route, and then the best of each other kind."""
    findings, level = campaign.findings, campaign.level
    rows = campaign.ledger.sure_survivors(level.tuning_samples)
    if not len(rows) or not campaign.threat.eps or not (findings.layers.swapped or len(findings.routes) > 1):
        return campaign.routes
    trials = _Trials(campaign, "tuning the gradient", rows, level.tuning_steps)
    through = max(findings.routes[::-1], key=trials.merit).straight_through
    if findings.layers.swapped:
        # A swap may misread an unusual neuron, so the model's own gradient always competes, untouched.
        trials.merit(Route(None, through))
        # A sharp surrogate does better without the path through the reset, so that is tried first.
        detach = campaign.runner.model.adapter.may_detach_resets()
        for gradient in level.tuning_gradients:
            trials.merit(Route(read_gradient(gradient), through, detach))
        _find_sharpness(trials, Route(FIRST_SURROGATE, through, detach))
        trials.merit(max(trials.outcomes, key=trials.merit)._replace(detach_reset=False))
        campaign.notes += _duplicates(trials.outcomes)
    kinds: dict[tuple[str, bool], Route] = {}
    for route in trials.close():
        kinds.setdefault((route.rule, route.straight_through), route)
    return list(kinds.values())


def refine(campaign: Campaign) -> list[Route]:
    """Tune the sharpness again for long runs, which do best with a sharper surrogate than short ones."""
    ledger, level, (best, *others) = campaign.ledger, campaign.level, campaign.routes
    rows = ledger.some(ledger.survivors(NEAR), level.tuning_samples)
    if not len(rows) or best.sharpened(FINE_FACTOR) == best:
        return campaign.routes
    trials = _Trials(campaign, "tuning the sharpness", rows, LONG_RUN * level.tuning_steps)
    trials.merit(best)
    trials.walk(best._replace(detach_reset=campaign.runner.model.adapter.may_detach_resets()), FINE_FACTOR)
    return [trials.close()[0], *others]


def sparse_routes(campaign: Campaign) -> list[Route]:
    """Under l0 a trial costs as much as the attack, so both adaptive gradients are simply used in turn."""
    best = campaign.routes[0]
    return [best._replace(gradient="pdsg"), best] if campaign.findings.layers.swapped else campaign.routes


def _find_sharpness(trials: _Trials, first: Route) -> None:
    trials.walk(first, COARSE_FACTOR)
    # Far from the membranes' scale all sharpnesses do alike, and the walk stalls. ASSG, which finds the
    # scale by itself, then does clearly better.
    adaptive = trials.merit(trials.best("assg"))
    if trials.merit(trials.best("arctan")) < adaptive - CLEARLY_WORSE * abs(adaptive):
        trials.walk(max((first.sharpened(factor) for factor in FAR_FACTORS), key=trials.merit), COARSE_FACTOR)


def _duplicates(outcomes: dict[Route, Outcome]) -> list[str]:
    first, *others = outcomes.values()
    if not first.correct.any() or not all(first.danger.equal(other.danger) for other in others):
        return []
    return [
        f"All {len(outcomes)} gradients that were tried gave the same result: swapping them had no effect."
    ]
