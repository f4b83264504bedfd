"""One stand-alone script for each finding in PyTorch. Run them, and do not import them."""
