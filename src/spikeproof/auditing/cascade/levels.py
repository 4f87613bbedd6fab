"""The audit's one search, and the budget that each level gives it. docs/methods/search.md has the reasons."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, TypeVar

from spikeproof.attacks.route import Gradient, Method
from spikeproof.attacks.spec import Source
from spikeproof.nn.gradients import ASSG, BPTR, HART, PDSG, RGA

Value = TypeVar("Value")


class Tuned(Enum):
    """A stage's gradient, in terms of what the tuning found."""

    BEST = auto()
    SECOND = auto()  # The best of another kind.
    OTHER_RESET = auto()  # The best, with the path through the reset cut if it has one, or else restored.
    FIXED = auto()  # The best that needs no steps to adapt, for short runs.
    SHARPER = auto()  # Without spikes, this and the next are one more random start.
    SOFTER = auto()
    SHARPEST = auto()  # For long runs of small steps. Without spikes the stage is left out.


BEST, SECOND, OTHER_RESET, FIXED, SHARPER, SOFTER, SHARPEST = Tuned
OWN = None
MAIN, RACE, BREED, EVOLVE, SOLVE, SWAP = "main", "race", "breed", "evolve", "solve", "swap"
# The settings that say how long a stage runs. With one of them at zero, the stage is left out.
LENGTHS = ("steps", "rounds", "queries")
# A model is small if a pass of one sample takes less work than this. Its calls then cost more than its samples.
SMALL = 60_000


@dataclass(frozen=True)
class Stage:
    attack: str  # A stage whose attack is not defined under the threat is left out.
    settings: Mapping[str, Any] = field(default_factory=dict)
    near: float | None = None  # Only survivors this near to falling; see `WorstCase.survivors`.
    gradient: Tuned | Gradient = BEST  # Any other needs spikes that take it, or the stage is left out.
    warm: bool = False
    source: Source | None = None
    draws: int | None = None  # Per gradient, in place of the level's. A race's grow with the level's.
    # The kind of task that it is for. A discrete one is a choice among events, or among an encoder's spike trains.
    only: Literal["spikeless", "large", "continuous", "discrete", "driven"] | None = None
    checked: bool = False  # A few of the survivors that are not near take part, to show that they need not.
    again: int = 0  # It runs up to this many more times, for as long as it breaks a sample.
    # If it outdoes all the runs before it, its gradient becomes the best, and this stage follows.
    if_better: "Stage | None" = None


@dataclass(frozen=True)
class Level:
    stages: tuple[Stage, ...]
    random_stages: tuple[Stage, ...]  # For a randomized model, before the ladder of draws,
    late_random_stages: tuple[Stage, ...]  # and after it.
    tuning_samples: int
    tuning_steps: int
    tuning_gradients: tuple[Gradient, ...]
    population_work: float  # The most that one stage of a population may spend on a sample.
    listing_work: float  # The most that trying all of a sample's allowed inputs may take.
    # A probe that finds nothing rules out an attack that breaks this share of the survivors. At 0 it takes all.
    probe_share: float
    far_share: float  # The same for the survivors that look far from falling, and the long runs.
    probe_queries: int
    fallback_queries: int
    ladder: tuple[int, ...]  # Draws per gradient, rung by rung.
    ladder_steps: int
    choosing_draws: int
    scoring_draws: int


def _race(
    steps: int, near: float | None, rivals: int, gradient: Tuned = BEST, restarts: int = 0, **more: Any
) -> Stage:
    settings = {"steps": steps, "rivals": rivals, **({"restarts": restarts} if restarts else {})}
    return Stage(RACE, settings, near, gradient, warm=True, **more)


def _opening(steps: int, **more: Any) -> Stage:
    """Every survivor, toward each likely class. It shows how near each is to falling."""
    return Stage(RACE, {"steps": steps, "rivals": 9}, gradient=FIXED, **more)


def _polish(steps: int, near: float | None, relative_step: float, **more: Any) -> Stage:
    return Stage(MAIN, {"steps": steps, "relative_step": relative_step}, near, SHARPEST, warm=True, **more)


def _transfer(source: Source, steps: int, near: float | None = None) -> Stage:
    return Stage(MAIN, {"steps": steps}, near, source=source)


def _breed(rounds: int, families: int, near: float | None, **more: Any) -> Stage:
    return Stage(BREED, {"rounds": rounds, "families": families}, near, warm=True, **more)


def _solve(rivals: int, near: float | None) -> Stage:
    return Stage(SOLVE, {"rivals": rivals}, near, warm=True, only="driven")


def _evolve(queries: int, near: float | None, **more: Any) -> Stage:
    return Stage(EVOLVE, {"queries": queries}, near, warm=True, again=2, **more)


def _level(budget: int) -> Level:
    def by(*quick_standard_thorough: Value) -> Value:
        return quick_standard_thorough[budget]

    def kept(*stages: Stage) -> tuple[Stage, ...]:
        return tuple(stage for stage in stages if all(stage.settings.get(key, 1) for key in LENGTHS))

    widest = partial(_race, by(80, 120, 200), by(0.25, 0.35, 0.8), checked=True)
    long_runs = (
        widest(by(1, 2, 3)),
        # Short trials cannot tell whether a long run does better with the path through the reset.
        _race(by(0, 80, 150), by(0, 0.2, 0.5), 1, OTHER_RESET, if_better=widest(3, restarts=1)),
        _race(by(0, 80, 150), by(0, 0.2, 0.5), 1, SECOND),
        _race(by(0, 340, 500), by(0, 0.13, 0.35), 1),
        _polish(by(120, 300, 500), by(0.4, 0.55, None), by(0.3, 0.35, 0.35), checked=by(False, True, True)),
        _race(by(0, 140, 300), by(0, 0.06, 0.2), 1, SHARPER, restarts=3),
        _polish(by(0, 400, 800), by(0, 0.15, 0.35), 0.25),
        _race(by(0, 200, 500), by(0, 0.04, 0.12), 1, SOFTER, restarts=by(0, 1, 3)),
        # The last of the margin goes by luck under l0, and each sharpness tries other swaps.
        *(
            Stage(SWAP, {"steps": by(0, 600, 1500), "relative_step": 0.1}, by(0, 0.04, 0.12), each, warm=True)
            for each in (SHARPER, SHARPEST, BEST)
        ),
    )
    # What others have published, as a guard against a blind spot of our own searches.
    peers = (
        *(
            Stage(MAIN, {"steps": 100}, 0.5, other)
            for other in (OWN, Method.CHOICE, PDSG(), HART(), RGA(), BPTR())
        ),
        *(Stage(name) for name in ("apgd-ce", "apgd-dlr", "apgd-t", "fab", "spikefool")),
        *(Stage("sda", gradient=gradient) for gradient in (PDSG(), BEST)),
    )
    return Level(
        stages=kept(
            _opening(by(10, 12, 30)),
            _race(by(30, 40, 100), by(0.7, 0.8, None), by(2, 3, 9)),
            _transfer("source", by(20, 30, 100)),
            _breed(by(3, 4, 8), by(1, 4, 8), by(0.4, 1.0, None), checked=True),
            *by((), (_solve(3, 0.6),), (_solve(9, None),)),
            _evolve(by(0, 2400, 20_000), by(0, 0.6, None), only="continuous"),
            _breed(by(0, 12, 30), by(0, 8, 16), by(0, 0.5, 1.0), only="continuous", again=2),
            _evolve(by(0, 6400, 40_000), by(0, 1.5, None), only="discrete", checked=True),
            *(replace(stage, only="large") for stage in long_runs),
            Stage("apgd-ce", {"steps": by(0, 50, 0)}, 0.15, only="spikeless"),
            _transfer("twin", by(0, 20, 100), by(0, 0.15, None)),
            *by((), (), peers),
        ),
        random_stages=(
            _opening(by(12, 12, 30), draws=by(1, 2, 4)),
            _opening(by(15, 20, 100), source="twin", draws=by(1, 2, 2)),
            _race(by(40, 60, 200), by(1.0, 1.0, None), by(2, 3, 9), draws=1),
        ),
        late_random_stages=kept(
            _race(by(100, 250, 500), by(0.3, 0.3, 0.6), by(1, 2, 3), draws=1),
            _breed(by(3, 8, 20), by(1, 4, 8), by(0.3, 0.5, 1.0), draws=1),
            _race(by(0, 0, 100), 0.5, 1, draws=16),
            _transfer("source", by(20, 30, 100)),
        ),
        tuning_samples=by(6, 10, 40),
        tuning_steps=by(12, 16, 60),
        tuning_gradients=by((ASSG(0.93),), (ASSG(0.93),), (OWN, *map(ASSG, (0.7, 0.85, 0.93)), PDSG())),
        population_work=by(5e7, 1e9, 1e10),
        listing_work=by(1e8, 2e9, 2e10),
        probe_share=by(0.32, 0.1, 0),
        far_share=by(0.65, 0.3, 0.1),
        probe_queries=by(200, 1000, 5000),
        fallback_queries=by(1000, 5000, 10_000),
        ladder=by((1, 2, 8), (1, 4, 16), (1, 4, 16, 64)),
        ladder_steps=by(10, 10, 50),
        choosing_draws=by(16, 32, 64),
        scoring_draws=by(20, 100, 200),
    )


LEVELS = {name: _level(budget) for budget, name in enumerate(("quick", "standard", "thorough"))}


def level_named(name: str | None) -> Level:
    """An audit of named attacks alone has no level, and takes its numbers of draws from `standard`."""
    return LEVELS[name or "standard"]
