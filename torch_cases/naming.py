"""Torch's names for optimizer state, by the canonical ones. This imports no framework."""

SLOTS = {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq", "momentum": "momentum_buffer"}
