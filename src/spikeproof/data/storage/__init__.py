"""Where decoded samples are kept.

A `listing` names the samples that are still to be decoded. `workers` decodes them in other processes, the `cache`
keeps the result until a source changes, and `stores` reads batches back, or decodes photographs as they are needed.
"""
