"""What each level runs. docs/measurements/attacks.md gives the measurements behind the order."""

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


BEST, SECOND, FIXED, SHARPER, SOFTER = Tuned
OWN = None
MAIN = "main"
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
    draws: int | None = None  # Per gradient, in place of the level's.


@dataclass(frozen=True)
class Level:
    stages: tuple[Stage, ...]
    long_stages: tuple[Stage, ...]  # After the sharpness has been tuned for long runs.
    sparse_stages: tuple[Stage, ...]  # Under l0.
    random_stages: tuple[Stage, ...]  # For a randomized model, after the ladder of draws.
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


_SHORT_SPIKEFOOL = Stage("spikefool", {"rounds": 5, "steps": 10, "targets": 3})

QUICK = Level(
    stages=(_climb(30), *_sweep(range(1, 4), 6), *_sweep(range(4, 10), 2), _transfer("source", 20)),
    long_stages=(_polish(60, 0.4), _polish(100, 0.15, SHARPER)),
    sparse_stages=(
        _SHORT_SPIKEFOOL,
        Stage("sda", {"queries": 1000}),
        Stage("sda", {"queries": 1000}, gradient=OWN),
    ),
    random_stages=(
        *_cheap_sweep(12, 1),
        *_long_on_one_draw(60),
        _climb(15, loss="ce"),
        _transfer("source", 20),
    ),
    tuning_samples=10,
    tuning_steps=20,
    tuning_gradients=(ASSG(0.93),),
    probe_samples=8,
    probe_queries=200,
    fallback_queries=1000,
    ladder=(1, 2, 8),
    ladder_steps=15,
    choosing_draws=16,
    scoring_draws=20,
)

STANDARD = Level(
    stages=(_climb(30), *_sweep(range(1, 4), 15), *_sweep(range(4, 10), 5), _transfer("source", 30)),
    long_stages=(
        _polish(100, 0.6),
        *_sweep(range(1, 4), 100, 0.3),
        _climb(100, 0.25, SECOND),
        _polish(200, 0.25, SHARPER),
        Stage("apgd-ce", near=0.25),
        _transfer("twin", 20, 0.25),
        _climb(300, 0.15),
        _polish(200, 0.08, SOFTER, 0.25),
    ),
    sparse_stages=(
        _SHORT_SPIKEFOOL,
        Stage("sda"),
        Stage("sda", gradient=SECOND),
        Stage("sda", gradient=OWN),
    ),
    random_stages=(
        *_cheap_sweep(30, 2),
        *_long_on_one_draw(150),
        _climb(25, loss="ce"),
        *_sweep(range(1, 3), 15),
        _transfer("source", 30),
    ),
    tuning_samples=16,
    tuning_steps=30,
    tuning_gradients=(OWN, ASSG(0.93)),
    probe_samples=10,
    probe_queries=1000,
    fallback_queries=5000,
    ladder=(1, 4, 16),
    ladder_steps=25,
    choosing_draws=32,
    scoring_draws=100,
)

THOROUGH = Level(
    stages=STANDARD.stages,
    long_stages=(
        *STANDARD.long_stages,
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
    ),
    sparse_stages=(*STANDARD.sparse_stages, Stage("spikefool")),
    random_stages=(
        *_cheap_sweep(100, 2),
        *_long_on_one_draw(300),
        _climb(50, loss="ce"),
        *_sweep(range(1, 10), 20),
        _polish(50, None),
        _transfer("twin", 100),
        _transfer("source", 100),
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
)

LEVELS = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}
