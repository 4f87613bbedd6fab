"""The files of NIR's paper, run here and elsewhere: `python -m benchmarks.exchange.paper NIR RECORDING`.

NIR is a checkout of github.com/neuromorphs/NIR, and RECORDING is any N-MNIST recording.
"""

import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch

from benchmarks import results
from spikeproof.data.formats.nmnist import read_nmnist
from spikeproof.graph.nir.network import load_nir
from tests.graph.exchange.graphs import in_library

DT = 1e-4
BRAILLE = "03_rnn/braille_noDelay_bias_zero.nir", "03_rnn/braille_noDelay_noBias_subtract.nir"


def single_neuron(folder: Path) -> dict:
    """Each trace has the columns input, membrane and spike."""
    traces = {path.stem[4:]: np.loadtxt(path, delimiter=",") for path in sorted(folder.glob("lif_*.csv"))}
    x = torch.tensor(traces["exact"][:, 0]).float().view(1, -1, 1)
    ours = load_nir(folder / "lif_norse.nir", dt=DT).step_logits(x).flatten().numpy()
    recorded = {name: np.flatnonzero(trace[:, 2]).tolist() for name, trace in traces.items()}
    return {"ours": np.flatnonzero(ours).tolist(), "recorded": recorded}


def millisecond_frames(recording: Path) -> torch.Tensor:
    events = read_nmnist(recording)
    frames = np.zeros((events.t.max() // 1000 + 1, 1, 2, 34, 34), np.float32)
    np.add.at(frames, (events.t // 1000, 0, events.p.astype(int), events.y, events.x), 1)
    return torch.as_tensor(frames)


def against_library(path: Path, library: str, x: torch.Tensor) -> dict:
    network = load_nir(path, reading=library, dt=None if library == "sinabs" else DT)
    ours = network.step_logits(x.transpose(0, 1))
    theirs = in_library(library, path, x, DT).reshape(ours.shape)  # Norse flattens a batch of one away.
    return {
        "file": path.name,
        "library": f"{library} {version(library)}",
        "samples": x.shape[1],
        "steps": len(x),
        "spikes": int(theirs.sum()),
        "other_spikes": int((ours - theirs).abs().sum()),
    }


@torch.no_grad()
def main(checkout: str, recording: str) -> None:
    paper, frames = Path(checkout, "paper"), millisecond_frames(Path(recording))
    touches = (torch.rand(256, 16, 12, generator=torch.Generator().manual_seed(0)) < 0.05).float()
    trials = [("02_cnn/cnn_sinabs.nir", library, frames) for library in ("sinabs", "norse")]
    trials += [(file, library, touches) for file in BRAILLE for library in ("spikingjelly", "norse")]
    networks = [against_library(paper / file, library, x) for file, library, x in trials]
    results.write("exchange/paper", {"neuron": single_neuron(paper / "01_lif"), "networks": networks})


if __name__ == "__main__":
    main(*sys.argv[1:])
