"""Reads anyone's live Torch objects, apart from the checkpoint code that the suite tests."""
