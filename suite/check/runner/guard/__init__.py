"""Keeps the command from harming the user's checkpoints, which lie outside `{dir}`."""
