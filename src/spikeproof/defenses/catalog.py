"""The table of defenses."""

from spikeproof.defenses.adv_bnn import AdvBnn
from spikeproof.defenses.any_order import AnyOrder
from spikeproof.defenses.at import AdversarialTraining
from spikeproof.defenses.base import Defense
from spikeproof.defenses.clearance import Clearance
from spikeproof.defenses.conditions import Conditions
from spikeproof.defenses.ctrw import Ctrw
from spikeproof.defenses.distill import Distill
from spikeproof.defenses.dither import Dither
from spikeproof.defenses.dlif import Dlif
from spikeproof.defenses.ema import WeightAveraging
from spikeproof.defenses.feel import Feel
from spikeproof.defenses.hire import Hire
from spikeproof.defenses.hosnn import Hosnn
from spikeproof.defenses.ibp import IntervalTraining
from spikeproof.defenses.learn2perturb import Learn2Perturb
from spikeproof.defenses.pni import Pni
from spikeproof.defenses.rat import RegularizedAdversarialTraining
from spikeproof.defenses.rounding import Rounding
from spikeproof.defenses.sr import SparsityRegularization
from spikeproof.defenses.stod import Stod
from spikeproof.defenses.stog import Stog
from spikeproof.defenses.trades import Trades

# Combined defenses run in this order, whichever way the user lists them; users' own come last.
DEFENSES: dict[str, type[Defense]] = {
    "stod": Stod,
    "ctrw": Ctrw,
    "conditions": Conditions,
    "at": AdversarialTraining,
    "rat": RegularizedAdversarialTraining,
    "dlif": Dlif,
    "hosnn": Hosnn,
    "feel": Feel,
    "stog": Stog,
    "sr": SparsityRegularization,
    "hire": Hire,
    "trades": Trades,
    "pni": Pni,
    "adv-bnn": AdvBnn,
    "learn2perturb": Learn2Perturb,
    "rounding": Rounding,
    "dither": Dither,
    "distill": Distill,
    "clearance": Clearance,
    "ibp": IntervalTraining,
    "any-order": AnyOrder,
    "ema": WeightAveraging,
}
