"""Running one attack on many samples, scoring what it proposes, and resuming."""
