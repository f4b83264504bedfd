"""`sameloss check`: records runs of the user's own trainer, and compares them."""
