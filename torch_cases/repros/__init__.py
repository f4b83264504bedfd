"""Functions that cases call in their ranks, to try PyTorch without our trainer."""
