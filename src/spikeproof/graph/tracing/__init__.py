"""From a model to its graph, by watching it run."""
