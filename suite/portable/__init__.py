"""Moves a user's model and optimizer between the frameworks. See docs/porting.md."""
