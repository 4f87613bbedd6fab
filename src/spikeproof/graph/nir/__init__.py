"""Networks that arrive as NIR files, and networks that leave as one.

A file becomes a `Graph`:

- `file` reads it within limits, and takes the nesting out. `usage` is what an export adds to the format.
- `readings` says how each library steps a neuron, and `nodes` makes layers of each node.
- `wiring` orders them and cuts the cycles, and `network` is the classifier.

A folded graph goes the other way: `writing` makes NIR nodes of it, and `exporting` reads those back to check them.
"""
