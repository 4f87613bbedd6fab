"""Architectures. One definition gives a spiking network and its ReLU twin.

`catalog.build` hands a `Blueprint` (shape, width, kind of activation) to an architecture's function, which
returns named layers, and wraps those in a `Classifier`. Each family of architectures has its own file.

`conversion` turns a trained twin into its spiking network, and `twin` goes the other way. `graph` finds out
what any model computes, as plain data, for the bounds and the export.
"""
