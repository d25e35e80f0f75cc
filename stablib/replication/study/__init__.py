"""What the two papers ask: the runs, the measurements and the claims."""
