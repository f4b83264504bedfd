"""Reads anyone's live tensors, models and optimizers, through their framework's backend."""
