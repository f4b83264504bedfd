"""The suite's own trainer: its model, parallelism, steps and checkpoints."""
