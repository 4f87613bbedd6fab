"""Showing what a data set holds."""
