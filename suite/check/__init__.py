"""`sameloss check`: histories from a trainer of the user's own, and the verdict on them."""
