"""A user's own variants, trained, measured and judged."""
