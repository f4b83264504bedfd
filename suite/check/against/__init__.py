"""`check --against`: compares a port with its original, layer by layer. See docs/against.md."""
