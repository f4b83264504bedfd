"""Joins the files that the ranks of Paddle's fleet have saved: TP, pipelines and sharding."""
