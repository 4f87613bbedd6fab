"""Event recordings that no camera made.

`saccades` moves a sensor over a still image, and `moving_bars` is a task in which only timing tells the class.
"""
