"""`sameloss explore`: scenarios that are drawn at random, and shrunk when they fail."""
