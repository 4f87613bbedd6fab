"""What sensors and chips do by chance. `spikeproof stress` measures it, and the defense `conditions` trains with it.

- `catalog` names each condition, with its strengths and what it applies to.
- `sensor` disturbs inputs. `faults` draws the faults of one simulated chip.
- `modules` gives those faults to a model's parameters and `LIF` layers, and `graphs` to the layers of a graph.
"""
