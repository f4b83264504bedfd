"""Says where each library puts the shards of whole tensors, by its objects' attributes alone."""
