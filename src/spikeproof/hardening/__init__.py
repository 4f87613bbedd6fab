"""Making a user's own network robust, in its own library.

- `api` is `spikeproof.harden`: it audits, trains, audits again and reports. `subject` opens what the user gives,
  and `method` chooses between the bounds and adversarial training. `checkpoint` writes the weights as the
  user's own file had them.
- `adversary` and `bounds` offer the same two methods to a training loop of the user's.
"""
