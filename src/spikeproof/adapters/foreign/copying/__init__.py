"""A faster copy of a user's spiking model, on which attacks propose their inputs. It never scores.

A model's time loop makes thousands of small calls, and each costs more in Python than in arithmetic. So one pass
of an attack, forward and backward, is recorded and rearranged. No library or neuron is known by name.

1. `tracing` watches PyTorch's operators on two samples. `cells` follows where each element goes, so that views,
   stacks and copies cost nothing later and the batch may have any size. `layers` keeps what is left to PyTorch.
2. `computation` holds what is computed for one sample. A layer that gets the same input at every step is there once,
   and so is its backward pass.
3. `scheduling` joins the steps of each layer into one call, and the arithmetic between layers into one sweep.
4. `running` carries that out, with the kernels of `sweeps` and the faster forms of `products`.
5. `checking` makes a copy, and keeps it only if it gives the model's outputs and gradients on other samples.
"""
