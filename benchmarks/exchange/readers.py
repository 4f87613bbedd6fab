"""Which libraries run which exported networks: `python -m benchmarks.exchange.readers`.

Each network is trained briefly and exported, and each library's own importer then runs the file.
"""

import contextlib
import io
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from spikeproof.errors import InputError
from spikeproof.graph.nir.network import load_nir
from spikeproof.graph.nir.readings import LIBRARIES
from tests.graph.exchange.graphs import as_fed, in_library
from tests.graph.exchange.networks import exported

SAMPLES = 64
BRIEFLY = {"epochs": 1, "width": 0.125, "train_samples": 1000, "batch_size": 32, "gtc_batches": 1}
HARD = {"tau": "none", "reset": "hard"}
NETWORKS = {
    "`spiking-convnet`, soft reset": {"neuron": {"tau": "none", "initial": 0.5}},
    "`spiking-convnet`, hard reset": {"neuron": HARD},
    "`spiking-convnet`, hard reset and a leak": {"neuron": {"tau": 2, "reset": "hard"}},
    "`spiking-convnet`, one step": {"steps": 1, "neuron": {"tau": "none", "initial": 0.5}},
    "`sew-resnet18`": {"model": "sew-resnet18", "width": 0.0625},
    "`spiking-wrn16`, hard reset": {"model": "spiking-wrn16", "neuron": HARD, "width": 0.0625},
}


def same_predictions(library: str, file: Path, x: torch.Tensor, expected: torch.Tensor) -> int | None:
    """None if the library fails on the file."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            logits = in_library(library, file, as_fed(load_nir(file), x)).sum(0)
        return int((logits.argmax(1) == expected).sum()) if logits.shape[:-1] == expected.shape else None
    except Exception:
        return None


@torch.no_grad()
def trial(model: torch.nn.Module, x: torch.Tensor, file: Path) -> dict:
    try:
        export = exported(model, x, file, overwrite=True)
    except InputError as refusal:
        return {"refused": str(refusal)}
    expected = model(x).argmax(1)
    return {
        "other_spikes": export.comparison.other_spikes,
        "classes_predicted": len(expected.unique()),
        "promised": [library for library, objection in export.libraries.items() if objection is None],
        "same_predictions": {library: same_predictions(library, file, x, expected) for library in LIBRARIES},
    }


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, settings) in enumerate(NETWORKS.items()):
            run = spikeproof.train(Path(folder, str(number)), **(BRIEFLY | settings))
            x = run.dataset().test.take(slice(SAMPLES))
            for bits in (None, 8):
                rows.append(
                    {"network": name, "bits": bits, **trial(run.load(bits=bits), x, Path(folder, "a.nir"))}
                )
    versions = {library: version(library) for library in LIBRARIES}
    results.write("exchange/readers", {"samples": SAMPLES, "versions": versions, "networks": rows})


if __name__ == "__main__":
    main()
