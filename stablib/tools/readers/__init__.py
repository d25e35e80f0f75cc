"""A user's data and weights, read from their files."""
