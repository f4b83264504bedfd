"""Mappings: how one model's tensors become another's, or stored ones. See docs/mappings.md."""
