"""The table of attacks. An entry here is offered by `--attacks` and tested by the shared laws."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from spikeproof.attacks import dlr
from spikeproof.attacks.apgd import apgd_ce, apgd_dlr, apgd_targeted
from spikeproof.attacks.cw_l2 import cw_l2
from spikeproof.attacks.deepfool import deepfool
from spikeproof.attacks.evolve import evolve
from spikeproof.attacks.fab import fab
from spikeproof.attacks.mi_fgsm import mi_fgsm
from spikeproof.attacks.pgd import fgsm, pgd
from spikeproof.attacks.pixle import pixle
from spikeproof.attacks.retime import retime
from spikeproof.attacks.sa_pgd import sa_pgd
from spikeproof.attacks.sampling import random_search
from spikeproof.attacks.sda import sda
from spikeproof.attacks.spikefool import spikefool
from spikeproof.attacks.square import square
from spikeproof.attacks.swap import swap
from spikeproof.attacks.threat import THREATS
from spikeproof.nn.gradients import ASSG, PDSG, SpikeGradient


@dataclass(frozen=True)
class Attack:
    """`function(target, x, y, threat, **settings) -> x_adv`. Its keyword-only arguments are its settings."""

    function: Callable[..., Tensor]
    norms: tuple[str, ...] = ("linf", "l2")
    bounded: bool = True  # An unbounded attack ignores ε, runs under any norm and is reported apart.
    queries: bool = False  # It reads logits and never asks for a gradient.
    gradient: SpikeGradient | None = None  # Its default spike gradient, in place of the model's own.
    refills: bool = False  # It takes more samples than `target.batch_size` and works through them.
    note: Callable[[int], str | None] | None = None  # A remark for the report, given the class count.


ATTACKS: dict[str, Attack] = {
    "fgsm": Attack(fgsm),
    "pgd": Attack(pgd),
    # The STOD paper's attack has steps of 0.01 at ε = 8/255.
    "pgd7": Attack(partial(pgd, steps=7, relative_step=0.01 / (8 / 255))),
    "pgd20": Attack(partial(pgd, steps=20)),
    "mi-fgsm": Attack(mi_fgsm),
    "cw20": Attack(partial(pgd, steps=20, loss="cw")),
    "sa-pgd": Attack(sa_pgd, gradient=ASSG(), refills=True),
    "random": Attack(random_search, norms=THREATS, queries=True),
    "apgd-ce": Attack(apgd_ce, refills=True),
    "apgd-dlr": Attack(apgd_dlr, refills=True, note=partial(dlr.substitute_note, needed=dlr.CLASSES)),
    "apgd-t": Attack(
        apgd_targeted, refills=True, note=partial(dlr.substitute_note, needed=dlr.TARGETED_CLASSES)
    ),
    "fab": Attack(fab),
    "square": Attack(square, norms=("linf", "l2", "shift"), queries=True),
    "evolve": Attack(evolve, norms=THREATS, queries=True),
    "pixle": Attack(pixle, bounded=False, queries=True),
    "deepfool": Attack(deepfool, bounded=False),
    "cw-l2": Attack(cw_l2, bounded=False),
    "sda": Attack(sda, norms=("l0",), gradient=PDSG()),
    "spikefool": Attack(spikefool, norms=("l0",)),
    "swap": Attack(swap, norms=("l0",)),
    "retime": Attack(retime, norms=("shift",)),
}
