"""Calling a user's model as their own loop would.

A `Driver` (driver.py) shapes and encodes the input (inputs.py), calls the model once or step by step
(stepping.py), and reads the logits from what comes back (outputs.py). The user's flags say how. What can be
measured, fitting.py measures: the sample axis (axes.py) and a batch size that is built into the model.
If the model fails, suggesting.py tries other flags and names those that work.
"""
