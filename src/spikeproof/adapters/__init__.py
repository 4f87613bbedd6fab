"""How any model is driven: one call from inputs to logits, with a backward pass that can be swapped."""
