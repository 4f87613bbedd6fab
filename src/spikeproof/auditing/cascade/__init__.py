"""Which attacks run on which samples, and with which gradient."""
