"""The trials of CTRW and its rivals that are no study."""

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


def protocols(trial: str) -> str:
    rows = []
    for run in _runs(trial).values():
        if "robust" not in run:
            continue
        settings, scored = run["settings"], run["protocols"] or {}
        retried = {each["tries"]: each["accuracy"] for each in scored.get("resubmissions", ())}
        rows.append(
            [
                f"`{settings['defense']}`"
                + (", per step" if settings.get("ctrw", {}).get("per_step") else ""),
                *([f"{run['gtc']:.2f}"] if run["gtc"] else []),
                percent(run["clean"]["accuracy"]),
                *(percent(scored[key]["accuracy"]) if scored else "" for key in PROTOCOLS),
                f"**{percent(run['robust']['accuracy'])}**",
                percent(retried.get(20, run["robust"]["accuracy"])),
            ]
        )
    head = ["Clean", *PROTOCOLS.values(), "Audited", "After 20 tries"]
    return table(["Defense", *(["GTC"] if len(rows[0]) > len(head) + 1 else []), *head], rows)


def longer_attack() -> str:
    runs, attack = _runs("steps"), "sa-pgd(steps=60,draws=16)"
    sample, step = (runs[name][attack]["accuracy"] for name in ("per-sample", "per-step"))
    return (
        f"`{attack}` did no better: it left {sample:.1%} with one draw per sample, and {step:.1%} per step."
    )


def kl_weights() -> str:
    rows = (
        [f"`{r['kl']}`", f"{r['alpha']:g}", percent(r["accuracy"])]
        for r in _runs("rivals")["adv-bnn-validation"]
    )
    return table(["`kl`", "`alpha`", "Validation accuracy"], rows)


def cost() -> str:
    rows = (
        [
            f"`{case['model']}`",
            f"PGD-{case['attack_steps']}" if case["attack_steps"] else "Natural",
            "Step" if case["per_step"] else "Sample",
            f"{case['ratio']:.2f}×",
        ]
        for case in results.read("ctrw/cost")["steps"]
    )
    return table(["Model", "Training", "One draw per", "Time with the layer"], rows)


def _runs(trial: str) -> dict:
    return results.read(f"ctrw/robustness-{trial}")["runs"]


def _probabilities(case: dict) -> list[str]:
    return [percent(case["promised"]), percent(case["measured"])]
