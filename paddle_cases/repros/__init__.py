"""One stand-alone script for each finding in Paddle. Run them, and do not import them."""
