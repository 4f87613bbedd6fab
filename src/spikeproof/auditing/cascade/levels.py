"""What each level runs. docs/methods/search.md gives the reasons for the order."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from spikeproof.attacks.route import Gradient, Method
from spikeproof.attacks.spec import Source
from spikeproof.attacks.threat import Threat
from spikeproof.nn.gradients import ASSG, BPTR, HART, PDSG, RGA


class Tuned(Enum):
    """A stage's gradient, in terms of what the tuning found."""

    BEST = auto()
    SECOND = auto()  # The best of another kind.
    FIXED = auto()  # The best that needs no steps to adapt, for short runs.
    SHARPER = auto()  # Without spikes, this and the next are one more random start.
    SOFTER = auto()
    SHARPEST = auto()  # For long runs of small steps. Without spikes the stage is left out.


BEST, SECOND, FIXED, SHARPER, SOFTER, SHARPEST = Tuned
OWN = None
MAIN, RACE = "main", "race"
# Under l0 no stage takes the main attack.
MAIN_ATTACKS = {"linf": "sa-pgd", "l2": "sa-pgd", "l0": "sda", "shift": "retime"}


def main_attack(threat: Threat) -> str:
    """The attack that `MAIN` stands for. It takes a start, `steps`, `relative_step`, `loss` and `toward`."""
    return MAIN_ATTACKS[threat.norm]


@dataclass(frozen=True)
class Stage:
    attack: str  # A stage whose attack is not defined under the threat is left out.
    settings: Mapping[str, Any] = field(default_factory=dict)
    near: float | None = None  # Only survivors this near to falling; see `WorstCase.survivors`.
    gradient: Tuned | Gradient = BEST  # Any other needs spikes that take it, or the stage is left out.
    warm: bool = False
    source: Source | None = None
    draws: int | None = None  # Per gradient, in place of the level's. A race's grow with the level's.
    spikeless: bool = False  # Only for a model without spikes.


@dataclass(frozen=True)
class Level:
    stages: tuple[Stage, ...]
    sparse_stages: tuple[Stage, ...]  # Under l0.
    random_stages: tuple[Stage, ...]  # For a randomized model, before the ladder of draws,
    late_random_stages: tuple[Stage, ...]  # and after it.
    tuning_samples: int
    tuning_steps: int
    tuning_gradients: tuple[Gradient, ...]
    probe_samples: int | None  # None: every survivor.
    probe_queries: int
    fallback_queries: int
    ladder: tuple[int, ...]  # Draws per gradient, rung by rung.
    ladder_steps: int
    choosing_draws: int
    scoring_draws: int
    long_stages: tuple[Stage, ...] = ()  # After the sharpness has been tuned again, for long runs of `MAIN`.
    # Whether the trials of gradients and of draws are races, and checks begin on few samples and queries.
    frugal: bool = True


def _climb(
    steps: int, near: float | None = None, gradient: Tuned | Gradient = BEST, **settings: Any
) -> Stage:
    return Stage(MAIN, {"steps": steps, **settings}, near, gradient)


def _sweep(ranks: range, steps: int, near: float | None = None) -> list[Stage]:
    return [_climb(steps, near, FIXED if near is None else BEST, toward=rank) for rank in ranks]


def _polish(
    steps: int, near: float | None, gradient: Tuned | Gradient = BEST, relative_step: float = 0.5
) -> Stage:
    return Stage(MAIN, {"steps": steps, "relative_step": relative_step}, near, gradient, warm=True)


def _transfer(source: Source, steps: int, near: float | None = None) -> Stage:
    return Stage(MAIN, {"steps": steps}, near, source=source)


def _race(
    steps: int, near: float, rivals: int, gradient: Tuned = BEST, draws: int | None = None, **settings: int
) -> Stage:
    return Stage(RACE, {"steps": steps, "rivals": rivals, **settings}, near, gradient, warm=True, draws=draws)


def _opening(steps: int, source: Source | None = None, draws: int | None = None) -> Stage:
    """Every survivor, toward each likely class. It shows how near each is to falling."""
    return Stage(RACE, {"steps": steps, "rivals": 9}, gradient=FIXED, source=source, draws=draws)


def _cheap_sweep(steps: int, draws: int) -> list[Stage]:
    """For a randomized model: toward each likely class, on few draws and on the twin, which has no noise."""
    toward = [{"steps": steps if rank <= 3 else steps // 3, "toward": rank} for rank in range(1, 10)]
    return [
        *(Stage(MAIN, settings, gradient=FIXED, draws=draws) for settings in toward),
        *(Stage(MAIN, {"steps": 3 * steps, "toward": rank}, source="twin") for rank in range(1, 4)),
    ]


def _long_on_one_draw(steps: int) -> list[Stage]:
    """Where noise is faint, a spiking network still falls to many steps rather than to many draws."""
    return [replace(stage, draws=1) for stage in (_climb(steps), _polish(steps, None, SHARPER))]


def _every_run_to_its_end(steps: int, short_steps: int) -> tuple[Stage, ...]:
    return (_climb(30), *_sweep(range(1, 4), steps), *_sweep(range(4, 10), short_steps))


_SHORT_SPIKEFOOL = Stage("spikefool", {"rounds": 5, "steps": 10, "targets": 3})
_LONG_RUNS = (
    _polish(100, 0.6),
    *_sweep(range(1, 4), 100, 0.3),
    _climb(100, 0.25, SECOND),
    _polish(200, 0.25, SHARPER),
    Stage("apgd-ce", near=0.25),
    _transfer("twin", 20, 0.25),
    _climb(300, 0.15),
    _polish(200, 0.08, SOFTER, 0.25),
)

QUICK = Level(
    stages=(
        _opening(10),
        _race(30, 0.7, 2),
        _transfer("source", 20),
        _race(80, 0.25, 1),
        _polish(120, 0.4, SHARPEST, 0.3),
    ),
    sparse_stages=(
        _SHORT_SPIKEFOOL,
        Stage("sda", {"queries": 1000}),
        Stage("sda", {"queries": 1000}, gradient=OWN),
    ),
    random_stages=(_opening(12, draws=1), _opening(15, "twin", 1), _race(40, 1.0, 2, draws=1)),
    late_random_stages=(_race(100, 0.3, 1, draws=1), _transfer("source", 20)),
    tuning_samples=6,
    tuning_steps=12,
    tuning_gradients=(ASSG(0.93),),
    probe_samples=8,
    probe_queries=200,
    fallback_queries=1000,
    ladder=(1, 2, 8),
    ladder_steps=10,
    choosing_draws=16,
    scoring_draws=20,
)

STANDARD = Level(
    stages=(
        _opening(12),
        _race(40, 0.8, 3),
        _transfer("source", 30),
        _race(120, 0.35, 2),
        _race(80, 0.2, 1, SECOND),
        Stage("apgd-ce", {"steps": 50}, 0.15, spikeless=True),
        _transfer("twin", 20, 0.15),
        _race(340, 0.13, 1),
        _polish(300, 0.55, SHARPEST, 0.35),
        _race(140, 0.06, 1, SHARPER, restarts=3),
        _polish(400, 0.15, SHARPEST, 0.25),
        _race(200, 0.04, 1, SOFTER, restarts=1),
    ),
    sparse_stages=(
        _SHORT_SPIKEFOOL,
        Stage("sda"),
        Stage("sda", gradient=SECOND),
        Stage("sda", gradient=OWN),
    ),
    random_stages=(_opening(12, draws=2), _opening(20, "twin", 2), _race(60, 1.0, 3, draws=1)),
    late_random_stages=(_race(250, 0.3, 2, draws=1), _transfer("source", 30)),
    tuning_samples=10,
    tuning_steps=16,
    tuning_gradients=(ASSG(0.93),),
    probe_samples=10,
    probe_queries=1000,
    fallback_queries=5000,
    ladder=(1, 4, 16),
    ladder_steps=10,
    choosing_draws=32,
    scoring_draws=100,
)

THOROUGH = Level(
    stages=(*_every_run_to_its_end(15, 5), _transfer("source", 30)),
    long_stages=(
        *_LONG_RUNS,
        _climb(100),
        *_sweep(range(1, 10), 100),
        *(
            _climb(100, 0.5, gradient)
            for gradient in (SECOND, OWN, Method.CHOICE, PDSG(), HART(), RGA(), BPTR())
        ),
        Stage("apgd-ce"),
        Stage("apgd-dlr"),
        Stage("apgd-t"),
        Stage("fab"),
        _transfer("twin", 100),
        _polish(500, 0.3),
        _race(500, 0.2, 3, FIXED, restarts=2),
    ),
    sparse_stages=(*STANDARD.sparse_stages, Stage("spikefool")),
    random_stages=(),
    late_random_stages=(
        *_cheap_sweep(100, 2),
        *_long_on_one_draw(300),
        _climb(50, loss="ce"),
        *_sweep(range(1, 10), 20),
        _polish(50, None),
        _transfer("twin", 100),
        _transfer("source", 100),
        _race(500, 0.5, 3, draws=1),
    ),
    tuning_samples=40,
    tuning_steps=60,
    tuning_gradients=(OWN, *map(ASSG, (0.7, 0.78, 0.85, 0.9, 0.95)), PDSG()),
    probe_samples=None,
    probe_queries=5000,
    fallback_queries=10000,
    ladder=(1, 4, 16, 64),
    ladder_steps=50,
    choosing_draws=64,
    scoring_draws=200,
    frugal=False,
)

LEVELS = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}

# A race cannot move events in time, so under shift each run is a stage of its own.
_RETIMING = {
    "quick": replace(
        QUICK,
        stages=(*_every_run_to_its_end(6, 2), _transfer("source", 20)),
        long_stages=(_polish(60, 0.4), _polish(100, 0.15, SHARPER)),
        random_stages=(),
        late_random_stages=(
            *_cheap_sweep(12, 1),
            *_long_on_one_draw(60),
            _climb(15, loss="ce"),
            _transfer("source", 20),
        ),
        tuning_samples=10,
        tuning_steps=20,
        ladder_steps=15,
        frugal=False,
    ),
    "standard": replace(
        STANDARD,
        stages=THOROUGH.stages,
        long_stages=_LONG_RUNS,
        random_stages=(),
        late_random_stages=(
            *_cheap_sweep(30, 2),
            *_long_on_one_draw(150),
            _climb(25, loss="ce"),
            *_sweep(range(1, 3), 15),
            _transfer("source", 30),
        ),
        tuning_samples=16,
        tuning_steps=30,
        ladder_steps=25,
        frugal=False,
    ),
}


def level_under(name: str | None, norm: str) -> Level:
    """An audit of named attacks alone has no level, and takes its numbers of draws from `standard`."""
    return (LEVELS | _RETIMING if norm == "shift" else LEVELS)[name or "standard"]
