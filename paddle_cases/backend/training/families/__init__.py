"""The layers that differ between model families, in one file per family as in `common/models`."""
