"""Faults that `sameloss selftest` plants in the ranks, to show that the cases catch them."""
