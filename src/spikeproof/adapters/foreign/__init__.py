"""Auditing a model that was built with plain PyTorch, a spiking library or hand-made neurons."""
