"""Every listed model and defense, as settings for a tiny run."""

from spikeproof.defenses.catalog import DEFENSES
from spikeproof.models.catalog import MODELS
from tests.training import tiny

FOR_RELU_NETWORKS = {"pni", "adv-bnn", "learn2perturb", "trades", "rounding"}
WITH_AT = {"stod", "ctrw", "hire", "rat", "dlif", "hosnn", "feel", "stog", "sr"}

ON_IMAGES = [name for name, architecture in MODELS.items() if "image" in architecture.takes]

CASES = {name: {"model": name, "data": (tiny.images, 32), "width": 0.0625} for name in ON_IMAGES}
CASES |= {
    name: {"defense": name, "model": "convnet" if name in FOR_RELU_NETWORKS else "spiking-convnet"}
    for name in DEFENSES
}
CASES |= {f"{name},at": {"defense": f"{name},at"} for name in DEFENSES if name in WITH_AT}
CASES |= {
    "any-order": {"defense": "any-order", "model": "spiking-speck", "data": (tiny.frames, 8), "eps": 1},
    "stod,ctrw": {"defense": "stod,ctrw"},
    "rate": {"encoder": "rate"},
    "events": {"data": (tiny.frames, 8), "defense": "stod,at", "eps": 0.1},
    "adamw-augmented": {"optimizer": "adamw", "augment": {"crop": 1, "flip": True, "cutout": 2}},
    "accumulated-recomputed": {"defense": "stod,at", "encoder": "rate", "accumulate": 2, "recompute": True},
}


def settings_of(case):
    make, side = CASES[case].get("data", (tiny.images, 8))
    return {**CASES[case], "data": make(side)}
