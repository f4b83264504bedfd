"""What `inspect` and `diff` find out about anyone's checkpoint. No rank imports this."""
