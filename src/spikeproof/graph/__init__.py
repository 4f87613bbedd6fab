"""What a model computes, as a list of simple layers: the one walk that the bounds and the export share.

`walk` runs the model on a few samples and follows every operation on the input. It reads no source code and
trusts no class name but `LIF` and `OrthogonalKernels`, so a user's network is treated as a built-in one is.
Whatever it does not understand raises `NotUnderstood` with the reason.

- `layers` holds the result: a `Graph` of layers that each map [T, N, ...] to [T, N, ...].
- `tracing` watches the forward pass, and `calls` has the rule for each PyTorch function.
- `views` follows reshaping, so that it does not matter where a model keeps its time axis.
"""

from spikeproof.graph.layers import Graph, Node, NotUnderstood
from spikeproof.graph.tracing.watch import walk

__all__ = ["Graph", "Node", "NotUnderstood", "walk"]
