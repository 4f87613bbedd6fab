"""From a model to its graph. `walk` runs the model on a few samples and follows every operation on the input.

It reads no source code, so a user's network is treated as a built-in one is.

- `walking` compares a few passes. `watch` follows one, and `calls` has the rule for each PyTorch function.
- `views` follows reshaping, so that it does not matter where a model keeps its time axis.
- `constants` keeps the weights as they were when used, and how to compute them again.
- `leaves` says which `Neuron` each library's module is, and `whole` rolls up the loop that calls it.
- `agreement` checks each layer against what the model computed.
"""
