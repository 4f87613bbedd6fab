"""From what the user asked for to a checked case, before any attack."""
