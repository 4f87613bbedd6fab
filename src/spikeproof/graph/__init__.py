"""The one form of a network, and all that reads it.

- `layers` has the `Graph`, whose layers each map [T, N, ...] to [T, N, ...], and `run` its only executor.
- `tracing` makes a graph of any model, and `nir` of a file. What is not understood raises `NotUnderstood`.
- `bounds` proves things of a graph, `folding` (with `rewriting`) and `integer` round it, and `export` writes it.
- `unfolding` puts an export's weights back into a model.
"""

from spikeproof.graph.layers import Graph, Node, NotUnderstood
from spikeproof.graph.tracing.walking import walk

__all__ = ["Graph", "Node", "NotUnderstood", "walk"]
