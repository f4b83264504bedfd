"""Checkpoint folders on disk. Nothing here runs code from a file or needs a framework."""
