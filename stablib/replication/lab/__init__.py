"""What a notebook opens: its parameters and its tables."""
