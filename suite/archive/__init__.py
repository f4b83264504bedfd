"""`sameloss record` and `replay`: checkpoints of one build, for other builds to load."""
