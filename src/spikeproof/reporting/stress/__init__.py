"""Stress tests in a report: `tables` has their figures and columns, and `page` their curves and sections."""
