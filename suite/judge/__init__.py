"""Pure functions from histories to a verdict."""
