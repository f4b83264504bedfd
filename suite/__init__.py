"""Scenarios, and all that it takes to run, judge and report them."""
