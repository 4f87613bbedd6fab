"""The kind of step that the audit's own searches take under each threat."""

from torch import Tensor

from spikeproof.attacks.climb import Iterate, Move, settling
from spikeproof.attacks.interior_target import InteriorTarget
from spikeproof.attacks.recode import recoding
from spikeproof.attacks.retime import retiming
from spikeproof.attacks.sa_pgd import first_step, stride
from spikeproof.attacks.swap import swapping
from spikeproof.attacks.target import Target
from spikeproof.attacks.threat import Threat


def move_for(target: Target, x: Tensor, threat: Threat, steps: int, relative_step: float = 1.0) -> Move:
    """For runs of `steps` steps around the clean inputs `x`."""
    if threat.norm == "l0":
        return swapping(target, x, threat, steps, relative_step)
    if threat.norm == "shift":
        return retiming(target, x, threat, steps, relative_step)
    if isinstance(target, InteriorTarget) and target.recodes:
        return recoding(target, x, threat, steps, relative_step)

    def move(here: Iterate, gradient: Tensor, rows: Tensor, step: int, fresh: Tensor) -> Iterate:
        size = relative_step * first_step(threat) * settling(step, steps)
        # From a random start, only a double step can reach the far side.
        return stride(here, gradient, size * (1 + (step == 0) * fresh).to(x.dtype), x[rows], threat)

    return move
