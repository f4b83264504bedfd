"""What both frameworks share, in NumPy alone: recipes, histories, the referee, checkpoints."""
