"""What `spikeproof data` shows: a `summary` from one pass over every sample, and a `contact_sheet` of a few."""
