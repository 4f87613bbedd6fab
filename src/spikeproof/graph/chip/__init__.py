"""Networks on a chip that takes events one by one, as SynSense's Speck does."""
