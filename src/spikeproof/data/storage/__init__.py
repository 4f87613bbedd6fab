"""Where decoded samples are kept, and the processes that decode them."""
