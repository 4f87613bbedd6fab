"""Speed and memory. A ratio above 1 means that the other side takes longer or needs more."""

from benchmarks import results
from docs.generate.markdown import paragraphs, table

NETWORKS = ("spiking-convnet", "spiking-vgg11")
SIDES = {
    "spikeproof": "spikeproof",
    "floor": "Direct convolutions alone",
    "spikingjelly-compiled": "SpikingJelly, compiled",
    "spikingjelly": "SpikingJelly, eager",
    "snntorch": "snnTorch",
    "norse": "Norse",
}
STEPS = {
    "training": "Training",
    "training, bfloat16": "Training in bfloat16",
    "attack, arctan": "Attack under `arctan`",
    "attack, assg": "Attack under `assg`",
}


def peers() -> str:
    records, rows = results.read("speed/cpu"), []
    for network in NETWORKS:
        cases = [
            (f"{part.capitalize()} step", _tuned(part, network)["ms"], "ms")
            for part in ("training", "attack")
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


def shares() -> str:
    records = [_tuned("shares", network) for network in NETWORKS]
    rows = (
        [
            title,
            *(
                cell
                for r in records
                for cell in (_beside(r["ms"], step, "ms", "training"), f"{r['share'][step]:.0%}")
            ),
        ]
        for step, title in STEPS.items()
        if step in records[0]["ms"]
    )
    peaks = " and ".join(
        f"{rate} GFLOP/s in {name}" for name, rate in sorted(records[1]["peak_gflops"].items())
    )
    header = ["Step", *(cell for network in NETWORKS for cell in (network, "Share of the peak"))]
    return paragraphs(table(header, rows), f"Beside `{NETWORKS[1]}`, the peak was {peaks}.")


def audits() -> str:
    sides = {"direct": "PyTorch's products", "float32": "Ours", "bfloat16": "With bfloat16 gradients"}
    rows = (
        [
            network,
            found["direct"]["samples"],
            *(f"{found[side]['seconds']:.0f} s; {found[side]['audited'][0]:g}" for side in sides),
        ]
        for network, found in results.read("speed/audit").items()
    )
    return table(["Network", "Images", *sides.values()], rows)


def gpu() -> str:
    records = [results.read("speed/gpu")[network] for network in NETWORKS]

    def beside_best(times: dict[str, float]) -> str:
        best = min(ms for side, ms in times.items() if side.startswith("spikingjelly"))
        return f"{times['spikeproof']:.2f} ms, {best / times['spikeproof']:.2f}×"

    rows = ([part.capitalize(), *(beside_best(r[part]) for r in records)] for part in ("training", "attack"))
    return paragraphs(
        table(["Step: ours, and SpikingJelly's best", *NETWORKS], rows),
        f"Measured with version {results.version('speed/gpu')} on {records[0]['machine'].partition(';')[0]}.",
    )


def _tuned(part: str, network: str) -> dict:
    return results.read("speed/cpu")[f"{part}/{network}/tuned"]


def _beside(values: dict[str, float], name: str, unit: str, base: str = "spikeproof") -> str:
    """The base in its unit, and any other as a multiple of it."""
    if name == base:
        return f"{values[name]:,.{2 if values[name] < 20 else 0}f} {unit}"
    return f"{values[name] / values[base]:.2f}×" if name in values else ""
