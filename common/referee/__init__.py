"""The recipe computed in NumPy alone, and the bounds that follow from it."""
