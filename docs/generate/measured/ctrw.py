"""The trials of CTRW that are no study."""

from benchmarks import results
from docs.generate.markdown import percent, table

PROTOCOLS = {"known": "Draw known", "redraw": "Redraw", "fresh": "Fresh draws"}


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


def protocols() -> str:
    rows = []
    for run in _runs().values():
        settings, scored = run["settings"], run["protocols"] or {}
        retried = {each["tries"]: each["accuracy"] for each in scored.get("resubmissions", ())}
        rows.append(
            [
                f"`{settings['defense']}`"
                + (", per step" if settings.get("ctrw", {}).get("per_step") else ""),
                f"{run['gtc']:.2f}",
                percent(run["clean"]["accuracy"]),
                *(percent(scored[key]["accuracy"]) if scored else "" for key in PROTOCOLS),
                f"**{percent(run['robust']['accuracy'])}**",
                percent(retried.get(20, run["robust"]["accuracy"])),
            ]
        )
    head = ["Clean", *PROTOCOLS.values(), "Audited", "After 20 tries"]
    return table(["Defense", "GTC", *head], rows)


def longer_attack() -> str:
    runs, attack = _runs(), "sa-pgd(steps=60,draws=16)"
    sample, step = (runs[name][attack]["accuracy"] for name in ("per-sample", "per-step"))
    return (
        f"`{attack}` did no better: it left {sample:.1%} with one draw per sample, and {step:.1%} per step."
    )


def _runs() -> dict:
    return results.read("ctrw/robustness-steps")["runs"]


def _probabilities(case: dict) -> list[str]:
    return [percent(case["promised"]), percent(case["measured"])]
