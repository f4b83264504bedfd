"""Starts the command, steers it step by step, and records what it does."""
