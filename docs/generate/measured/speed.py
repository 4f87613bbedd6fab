"""Speed and memory. A ratio above 1 means that the other side takes longer or needs more."""

from typing import TYPE_CHECKING

from benchmarks import results
from docs.generate.markdown import paragraphs, table
from docs.generate.pages import Drawing
from spikeproof.reporting.document.plots import BLUE, GREY

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NETWORKS = ("spiking-convnet", "spiking-vgg11")
SIDES = {
    "spikeproof": "spikeproof",
    "floor": "Direct convolutions alone",
    "spikingjelly-compiled": "SpikingJelly, compiled",
    "spikingjelly": "SpikingJelly, eager",
    "snntorch": "snnTorch",
    "norse": "Norse",
}
GPU_SIDES = {
    "spikeproof": "spikeproof",
    "floor": "Convolutions alone, CUDA graph",
    "spikingjelly-compiled-graph": "SpikingJelly, compiled and CUDA graph",
    "spikingjelly-graph": "SpikingJelly, CUDA graph",
    "spikeproof-launched": "spikeproof, no graph",
    **{side: SIDES[side] for side in ("spikingjelly-compiled", "spikingjelly", "snntorch", "norse")},
    "spikeproof-64": "spikeproof, batches of 64",
    "release": "The first release",
}


def peers() -> str:
    records, rows = results.read("speed/cpu"), []
    for network in NETWORKS:
        cases = [
            (f"{part.capitalize()} step, {allocator}", records[f"{part}/{network}/{allocator}"]["ms"], "ms")
            for part in ("training", "attack")
            for allocator in ("tuned", "default")
        ]
        peaks = records[f"memory/{network}/tuned"]["mib"]
        cases += [(f"Peak memory, T = {steps}", values, "MiB") for steps, values in peaks.items()]
        rows.append([f"**{network}**", *[""] * len(SIDES)])
        rows += [[case, *(_beside(values, side, unit) for side in SIDES)] for case, values, unit in cases]
    machines = sorted({record["machine"] for record in records.values() if isinstance(record, dict)})
    return paragraphs(table(["", *SIDES.values()], rows), f"Measured on {'. '.join(machines)}.")


def levers() -> str:
    times = [_tuned("levers", network)["ms"] for network in NETWORKS]
    rows = ([lever, *(_beside(ms, lever, "ms", "as shipped") for ms in times)] for lever in times[0])
    return table(["Training step", *NETWORKS], rows)


def busy() -> str:
    seconds = results.read("speed/busy")["seconds"]
    names = {"sleeping": "Sleep, as the command has them", "spinning": "Spin, as by default"}
    rows = ([names[name], *(_beside(s, load, "s", "alone") for load in s)] for name, s in seconds.items())
    return table(["Idle threads", "An epoch alone", "Beside a busy core"], rows)


def gpu() -> str:
    records = [results.read("speed/gpu")[network] for network in NETWORKS]
    cases = {
        "Training step": ([record["training"] for record in records], "ms"),
        "Attack step": ([record["attack"] for record in records], "ms"),
        "Whole audit": ([{k: v["seconds"] for k, v in r.get("audit", {}).items()} for r in records], "s"),
        **{f"Peak memory, T = {t}": ([r["mib"][t] for r in records], "MiB") for t in records[0]["mib"]},
    }
    rows = [
        ["" if place else case, GPU_SIDES[side], *(_beside(found, side, unit) for found in values)]
        for case, (values, unit) in cases.items()
        for place, side in enumerate(side for side in GPU_SIDES if side in values[0])
    ]
    return paragraphs(table(["", "", *NETWORKS], rows), f"Measured on {records[0]['machine']}.")


def plot() -> Drawing:
    return Drawing("speed.svg", "Milliseconds per training step", results.path("speed/cpu"), _draw)


def _tuned(part: str, network: str) -> dict:
    return results.read("speed/cpu")[f"{part}/{network}/tuned"]


def _beside(values: dict[str, float], name: str, unit: str, base: str = "spikeproof") -> str:
    """The base in its unit, and any other as a multiple of it."""
    if name == base:
        return f"{values[name]:,.{2 if values[name] < 20 else 0}f} {unit}"
    return f"{values[name] / values[base]:.2f}×" if name in values else ""


def _draw(figure: "Figure") -> None:
    records = results.read("speed/cpu")
    figure.set_size_inches(9, 3.2)
    for axes, network in zip(figure.subplots(1, 2, sharey=True), NETWORKS, strict=True):
        for offset, allocator, strength in ((-0.2, "tuned", 1), (0.2, "default", 0.45)):
            ms = records[f"training/{network}/{allocator}"]["ms"]
            places, widths = [row + offset for row in range(len(SIDES))], [ms[side] for side in SIDES]
            colors = [BLUE if side == "spikeproof" else GREY for side in SIDES]
            label = f"{allocator} allocator"
            bars = axes.barh(places, widths, 0.38, color=colors, alpha=strength, label=label)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
        axes.set(title=network, xlabel="ms per training step", ylim=(len(SIDES) - 0.5, -0.5), xmargin=0.12)
        axes.set_yticks(range(len(SIDES)), SIDES.values())
    figure.axes[0].legend(frameon=False, loc="upper right")
