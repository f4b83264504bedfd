"""The PyTorch backend and its cases."""
