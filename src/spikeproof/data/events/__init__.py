"""Event recordings, real and simulated, and how they become frames."""
