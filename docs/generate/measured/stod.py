"""The trials of STOD and its rivals that are no study."""

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table


def gtc() -> str:
    runs = results.read("stod/gtc")["runs"]
    rows = []
    for defense, label in {"none": "Plain", "stod": "STOD"}.items():
        own = [run for run in runs if run["defense"] == defense]
        error = max(run.get("orthogonality_error", 0) for run in own)
        gtcs, accuracies = (f"{run['gtc']:.2f}" for run in own), (percent(run["accuracy"]) for run in own)
        rows.append([label, ", ".join(gtcs), ", ".join(accuracies), f"{error:.0e}" if error else ""])
    return table(["Three seeds", "GTC", "Validation accuracy", "Largest entry of |OᵀO − I|"], rows)


def curvature() -> str:
    found = results.read("stod/diagnosis")["bounds"]
    rows = (
        [
            f"Eq. {n}",
            f"{of['holds']} of {found['samples']}",
            *(f"{of[k]:,}" for k in ("least", "median", "most")),
        ]
        for n in (24, 5, 44)
        for of in [found[f"eq{n}"]]
    )
    return table(["Bound over eigenvalue", "Holds for", "Least", "Median", "Greatest"], rows)


def rivals() -> str:
    record = results.read("stod/rivals")
    found = record["spiking-convnet at width 0.25"]

    def cells(name: str) -> list[str]:
        return [percent(found[name][key], 0) if name in found else "" for key in ("clean", "pgd7", "audited")]

    alone = [name for name in found if "at" not in name.split(",")]
    rows = ([f"`{name}`", *cells(name), *cells("at" if name == "none" else f"{name},at")] for name in alone)
    residual = ", ".join(f"`{n}` {of['clean']:.0%}" for n, of in record["stod at width 0.125"].items())
    return paragraphs(
        table(["Defense", "Clean", "PGD-7", "Audited", "With `at`: clean", "PGD-7", "Audited"], rows),
        f"The residual networks start slowly. With STOD at width 0.125, the same training gives {residual} "
        "on 1,000 clean images.",
    )


def cost() -> str:
    record = results.read("stod/cost")
    time, rows = record["time"], []
    for recipe, found in record["memory"].items():
        sizes = found["megabytes_per_sample"]
        at_once = found["samples_at_once"], found["gigabytes_at_once"]["reference"]
        rows.append([f"`{recipe}`", f"{sizes['fused']:.1f}", f"{sizes['reference']:.1f}", *at_once])
    return paragraphs(
        f"STOD adds {time['overhead']:.0%} to a training step of `spiking-vgg11` at batch {time['batch']}: "
        f"{time['milliseconds']['stod']:.0f} ms against {time['milliseconds']['plain']:.0f} ms, "
        f"as medians of {time['rounds']} alternating rounds.",
        table(
            ["Recipe", "MB per sample, fused", "MB per sample, plain", "Samples at once", "GB, plain"], rows
        ),
    )


def command_times() -> str:
    time = results.read("stod/diagnosis")["time"]
    return (
        f"On that run, `diagnose` with its defaults takes {time['diagnose_seconds']:g} s. The report on a quick "
        f"audit of it takes {time['html_seconds']} s as HTML and {time['latex_seconds']} s as LaTeX."
    )
