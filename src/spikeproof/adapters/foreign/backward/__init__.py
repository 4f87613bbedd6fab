"""Giving the steps of a user's model another backward pass."""
