"""`spikeproof.to_sinabs`."""

from pathlib import Path
from typing import Any

from torch import nn

from spikeproof.graph.chip.sinabs import as_sinabs
from spikeproof.graph.integer.network import IntegerNetwork
from spikeproof.runs.run import Run


def to_sinabs(run: str | Path | Run, code: Any = ()) -> nn.Sequential:
    """The run's integer network as a flat sequence of Sinabs' layers. A float run is rounded to 8 bits.

    It takes [N·T, ...]: event counts, or round(255·x) of an image at each of its T steps. The sum of a sample's T
    outputs ranks the classes exactly as the integer network does. Call `sinabs.reset_states` before each batch.
    `DynapcnnNetwork` takes a run of the recipe `speck` unchanged. `code` is as in `load`.
    """
    run = Run(Path(run))
    network = run.load(code, bits=run.recipe.bits or 8)
    assert isinstance(network, IntegerNetwork)
    return as_sinabs(network.graph())
