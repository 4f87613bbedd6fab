"""Networks on a chip that takes events one by one, as SynSense's Speck does.

- `core` is one layer of such a chip, `reading` makes cores of a graph, and `limits` says whether they fit.
- `events` runs them, `orders` attacks the order of events, and `network` makes a classifier of the two.
- `proof` bounds the spikes for every order, `certificate` applies that to samples, and `training` makes it a loss.
- `peaks` and `peak_sweeps` are that loss's faster form for one hidden core on a CPU.
- `sinabs` writes an integer graph in Sinabs' own layers.
"""
