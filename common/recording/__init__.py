"""What ranks record while they train, and how it reaches the judge."""
