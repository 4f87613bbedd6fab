"""The same weights, audited as our model and in each library.

    python -m benchmarks.foreign.same_weights [LEVEL] [SAMPLES]

Each audit runs in a process of its own, since the two releases of SpikingJelly share a name. The older one
is looked for where `make` installs it. The network is trained once and cached.
"""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import spikeproof
from benchmarks import results
from benchmarks.attacks.networks import CACHE
from spikeproof.data.sources import load
from spikeproof.records.run import is_run
from tests.adapters.ports import NEURON, PORTS

RUN = CACHE / "fashion-hard-reset"
RECIPE = {"data": "fashion-mini", "defense": "at", "eps": 0.1, "width": 0.25, "epochs": 3, "neuron": NEURON}
OLD_RELEASE = str(Path(sys.prefix) / "spikingjelly-14")
OLD_SPIKINGJELLY = {"PYTHONPATH": os.pathsep.join([OLD_RELEASE, os.environ.get("PYTHONPATH", "")])}
LIBRARIES = ("spikingjelly", "snntorch", "norse")


def measure(name: str, level: str, samples: int) -> dict:
    ours, test = spikeproof.load(RUN), load(RECIPE["data"]).test
    model, options = PORTS[name](ours) if name in PORTS else (ours, {})
    x = test.take(slice(None))
    result = spikeproof.audit(model, x, test.labels, RECIPE["eps"], level=level, samples=samples, **options)
    return {
        "model": f"{name} {version(name)}" if name in LIBRARIES else name,
        "clean": result.clean.accuracy,
        "pgd7": result.literature["pgd7"],
        "audited": result.robust.accuracy,
        "trusted": result.trusted,
        "layers_found": result.spiking_layers.found,
        "layers_swapped": result.spiking_layers.swapped,
    }


def in_own_process(name: str, level: str, samples: str, environment: dict) -> dict:
    command = [sys.executable, "-m", "benchmarks.foreign.same_weights", level, samples, name]
    done = subprocess.run(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True
    )
    print(done.stdout, end="", flush=True)
    return json.loads(done.stdout.splitlines()[-1])


def main(level: str = "quick", samples: str = "200", name: str | None = None) -> None:
    torch.set_num_threads(1)
    if name:
        print(json.dumps(measure(name, level, int(samples))))
        return
    if not (is_run(RUN) and (RUN / "model.safetensors").exists()):
        spikeproof.train(RUN, model="spiking-convnet", **RECIPE)
    jobs = [
        ("spikeproof", {}),
        ("spikingjelly", OLD_SPIKINGJELLY),
        *((port, {}) for port in PORTS),
    ]
    rows = [in_own_process(port, level, samples, environment) for port, environment in jobs]
    results.write(
        "foreign/same-weights", {"recipe": RECIPE, "level": level, "samples": int(samples), "models": rows}
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
