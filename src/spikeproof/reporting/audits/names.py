"""How a report spells threats and attacks."""

import re

from spikeproof.records.audit import ThreatRecord

NORMS = {"linf": "L∞", "l2": "L2", "l0": "L0", "shift": "shift in frames"}


def eps_text(eps: float) -> str:
    """ε as a fraction such as 8/255 if it is one, and otherwise as a decimal."""
    levels = eps * 255
    in_levels = abs(levels - round(levels)) < 1e-4 and abs(eps - round(eps, 3)) > 1e-7
    return f"{round(levels)}/255" if in_levels else f"{eps:g}"


def norm_text(threat: ThreatRecord) -> str:
    return NORMS[threat.norm] + ", any order" * threat.asynchronous


def threat_text(threat: ThreatRecord) -> str:
    budgets = ":".join(map(eps_text, threat.channel_eps or [threat.eps]))
    return f"ε = {budgets}{' by channel' * bool(threat.channel_eps)} ({norm_text(threat)})"


def literature_name(key: str) -> str:
    """The name that papers use, such as PGD-7 for pgd7."""
    return re.sub(r"(?<=[A-Z])(?=\d+$)", "-", key.upper())


def claimed_key(literature: dict[str, float]) -> str | None:
    """The attack whose figure a paper would lead with."""
    return next((key for key in ("pgd20", "pgd7", *literature) if key in literature), None)
