"""Functions that cases call in their ranks, to try Paddle without our trainer."""
