"""Finding the steps in a user's model by watching it run."""
