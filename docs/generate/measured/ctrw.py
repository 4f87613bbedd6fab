"""The trials of CTRW that are no study."""

from benchmarks import results
from docs.generate.markdown import percent, table


def floors() -> str:
    rows = (
        [
            *(f"{case[key]:g}" for key in ("eps_r", "alpha")),
            f"`{case['formula']}`",
            f"{case['floor']:.3g}",
            f"{case['cosine']:.3f}",
            *_probabilities(case),
        ]
        for case in results.read("ctrw/bounds")["floor"]
    )
    return table(["ε_r", "α", "Formula", "Floor", "Mean cosine", "Promised, %", "Measured, %"], rows)


def ceilings() -> str:
    rows = (
        [case["model"], f"`{case['formula']}`", f"{case['ceiling']:.3g}", *_probabilities(case)]
        for case in results.read("ctrw/bounds")["ceiling"]
    )
    return table(["Model", "Formula", "Ceiling", "Promised, %", "Measured, %"], rows)


def _probabilities(case: dict) -> list[str]:
    return [percent(case["promised"]), percent(case["measured"])]
