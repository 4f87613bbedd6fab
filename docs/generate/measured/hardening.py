"""Hardening: before and after, and what the tools for a user's own loop cost."""

from benchmarks import results
from docs.generate.markdown import percent, table

TITLES = {
    "spikingjelly": "SpikingJelly `LIFNode`",
    "snntorch": "snnTorch `Leaky`",
    "norse": "Norse `LIFCell`",
    "sinabs": "Sinabs `IAF`",
    "without_bias": "`Leaky`, no bias or batch norm",
    "HandMade": "Hand-made",
}


def before_and_after(name: str) -> str:
    rows = [
        [
            found.get("title") or TITLES[key],
            *(
                " → ".join(_share(found[when], figure) for when in ("before", "after"))
                for figure in ("clean", "robust")
            ),
            _share(found["after"], "certified"),
            found["samples"],
            found["epochs"],
            found["processor_minutes"],
        ]
        for key, found in results.read(f"hardening/{name}").items()
    ]
    return table(["Network", "Clean", "Audited", "Certified", "Images", "Epochs", "Minutes"], rows)


def own_loop() -> str:
    rows = []
    for key, found in results.read("hardening/own-loop").items():
        attack, step = found["attack_ms"], found.get("step_ms")
        rows.append(
            [
                TITLES[key],
                f"{attack['Adversary'] / attack['by hand']:.2f}×",
                " → ".join(percent(found["accuracy"][way]) for way in ("by hand", "Adversary")),
                *(f"{step[way] / step['plain']:.2f}×" if step else "–" for way in ("bounds", "rates")),
            ]
        )
    return table(["Network", "`Adversary`", "Accuracy left", "`Bounds`", "On rates"], rows)


def _share(audit: dict, figure: str) -> str:
    if audit[figure] is None:
        return "–"
    return percent(audit[figure]) + (" (untrusted)" if figure == "robust" and not audit["trusted"] else "")
