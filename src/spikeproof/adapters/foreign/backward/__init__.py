"""Giving the spikes of a user's model another backward pass, while every value of the forward pass stays.

`surrogates.Rewiring` watches one pass of an attack. At each call that the `SpikeMap` lists, it lets the model
compute its spikes and lends them the slope of the attack's spike gradient. It draws on the other modules:

- `lending` gives a tensor another's gradient, and carries that through integers and booleans.
- `straight_through` passes rounding, sampling and cuts of the graph that are no neurons.
- `resets` cuts the path through a neuron's reset.

`rates` stands apart. BPTR, RGA and HART need a whole neuron, so they hook the modules of known libraries, and
`membranes` measures the constants of any other neuron.
"""
