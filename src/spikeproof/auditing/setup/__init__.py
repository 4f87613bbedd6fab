"""From what the user asked for to a checked case, before any attack.

`options` holds the choices, `samples` chooses among the test set, and `supplied` reads a user's own
inputs. `case` joins them, and gives the fingerprint by which a stored audit is recognized. `inspection` then
looks at the model, and returns findings: whether it is random, carries state, and has spikes within reach.
On a GPU, `memory` chooses the batch size.
"""
