"""Networks that arrive as NIR files, and networks that leave for a chip.

A NIR file becomes a classifier that an audit can attack:

- `nir_file` reads it within limits, and takes the nesting out.
- `wiring` orders the nodes and cuts the cycles, and `readings` says how each library steps a neuron.
- `nodes` and `neurons` make a layer of each node, and `network` runs them.

A trained model goes the other way, from the graph that `models.graph.walk` makes of it:

- `folding` moves batch norm and every other scale into the weights.
- `rounding` chooses whole numbers for those, and `integer_network` runs the result.
- `writing` makes NIR nodes of either form, and `export` reads them back before it writes the file.
"""
