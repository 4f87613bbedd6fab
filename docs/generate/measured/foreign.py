"""Audits of models from other libraries."""

from benchmarks import results
from docs.generate.markdown import codes, percent, table

HAND_MADE = {"function": "An `autograd.Function` of one's own", "idiom": "The detach idiom"}
STAIRCASES = {
    "integer": "Integers up to 4",
    "i-lif": "I-LIF",
    "ternary": "Ternary",
    "sinabs": "Sinabs' IAF",
    "qcfs": "QCFS",
    "fake-quantized": "Four bits, fake-quantized",
}


def same_weights() -> str:
    rows = (
        [
            HAND_MADE.get(row["model"], row["model"]),
            f"{row['layers_swapped']} of {row['layers_found']}",
            *(percent(row[key]) for key in ("clean", "pgd7", "audited")),
        ]
        for row in results.read("foreign/same-weights")["models"]
    )
    return table(["Neurons", "Layers reached", "Clean", "PGD-7", "Audited"], rows)


def public_models() -> str:
    rows = (
        [
            row["title"],
            f"{row['updates']} updates here" if row["updates"] else "published",
            row["steps"],
            f"{row['samples']} {row['data']}",
            f"{row['eps']:.2g}",
            f"{row['layers_reached']} of {row['layers_found']}",
            "trusted" if row["trusted"] else f"fails {codes(row['doubts'])}",
            *(percent(row[key]) for key in ("own_loop", "clean", "pgd7", "audited")),
        ]
        for row in results.read("foreign/public-models").values()
    )
    head = ["Model", "Weights", "T", "Samples", "ε", "Layers reached", "Verdict", "Authors' loop"]
    return table([*head, "Clean", "PGD-7", "Audited"], rows)


def staircases() -> str:
    rows = (
        [
            STAIRCASES[name],
            f"{row['layers_swapped']} of {row['layers_found']}",
            "trusted" if row["trusted"] else "not trusted",
            *(percent(row[key]) for key in ("clean", "pgd7", "by_hand", "audited")),
        ]
        for name, row in results.read("foreign/staircases").items()
    )
    return table(["Neuron", "Layers reached", "Verdict", "Clean", "PGD-7", "By hand", "Audited"], rows)
