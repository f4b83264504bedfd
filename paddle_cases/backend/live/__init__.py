"""Reads anyone's live Paddle objects, apart from the checkpoint code that the suite tests."""
