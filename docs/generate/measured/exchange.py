"""NIR files and integer networks."""

from benchmarks import results
from docs.generate.markdown import paragraphs, percent, table
from spikeproof.graph.nir.readings import READINGS

LIBRARIES = {"snntorch": "snnTorch", "spikingjelly": "SpikingJelly", "norse": "Norse", "sinabs": "Sinabs"}


def _weights(row: dict) -> str:
    return f"{row['bits']} bits" if row["bits"] else "float"


def integers() -> str:
    record = results.read("exchange/integers")
    epochs, alike = record["epochs"], record["portable_file"]["same_predictions"]
    networks = {
        "rounded": f"`certified`, {epochs['certified']} epochs",
        "tuned": f"Then {epochs['tuned']} more with `bits`",
        "portable": f"`certified-portable`, {epochs['portable']} more epochs",
    }
    rows = (
        [name, _weights(row), percent(row["clean"]), percent(row["certified"])]
        for key, name in networks.items()
        for row in record[key]
    )
    agreeing = (f"{alike[name]:,} in {LIBRARIES[name]}" for name in record["portable_file"]["promised"])
    c = record["c_file"]
    return paragraphs(
        f"One seed, on {record['samples']:,} test images of `{record['data']}` at ε = {record['eps']:g}.",
        table(["Network", "Weights", "Clean", "Certified"], rows),
        f"The NIR file of the last row gives our prediction on {' and on '.join(agreeing)}.",
        f"The C file of the second row has the same logits on {c['same_logits']:,} images and the same verdict of "
        f"the proof on {c['same_verdicts']:,}. With `gcc -Os` on x86-64 it takes "
        f"{c['classifying']['rom'] / 1024:.0f} KiB "
        f"of code and constants and {c['classifying']['ram'] / 1024:.0f} KiB of memory, or "
        f"{c['proving']['ram'] / 1024:.0f} KiB with the proof.",
    )


def readers() -> str:
    record = results.read("exchange/readers")

    def cell(row: dict, library: str) -> str:
        same = row["same_predictions"][library]
        return "fails" if same is None else f"**{same}**" if library in row["promised"] else str(same)

    alike: dict[tuple[str, ...], list[str]] = {}
    for row in (row for row in record["networks"] if "refused" not in row):
        alike.setdefault((row["network"], *(cell(row, library) for library in LIBRARIES)), []).append(
            _weights(row)
        )
    rows = ([network, ", ".join(weights), *cells] for (network, *cells), weights in alike.items())
    head = [f"{name} {record['versions'][library]}" for library, name in LIBRARIES.items()]
    return paragraphs(
        f"A cell counts the predictions, of {record['samples']}, that equal ours. It is bold where `export` "
        "said that the library gives the same spikes.",
        table(["Network", "Weights", *head], rows),
    )


def paper() -> str:
    record = results.read("exchange/paper")
    neuron, groups = record["neuron"], {}
    for simulator, steps in {"**spikeproof**": neuron["ours"], **neuron["recorded"]}.items():
        groups.setdefault(", ".join(map(str, steps)), []).append(simulator.replace("_", " "))
    rows = (
        [
            f"`{row['file']}`",
            row["library"],
            f"{row['samples']} × {row['steps']}",
            row["spikes"],
            row["other_spikes"],
        ]
        for row in record["networks"]
    )
    return paragraphs(
        table(
            ["Trace of `lif_norse.nir`", "Fires at the steps"], ([", ".join(v), k] for k, v in groups.items())
        ),
        table(
            ["Trained network", "Importer", "Samples × steps", "Its output spikes", "Ours differ in"], rows
        ),
    )


def readings() -> str:
    return table(
        ["Reading", "How it runs a graph"], ([f"`{name}`", r.summary] for name, r in READINGS.items())
    )
