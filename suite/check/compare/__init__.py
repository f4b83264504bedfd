"""Pure functions from the recorded runs of a user's trainer to a verdict."""
