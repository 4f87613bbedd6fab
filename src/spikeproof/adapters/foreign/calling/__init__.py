"""Calling a user's model: its inputs, its time loop and its outputs."""
