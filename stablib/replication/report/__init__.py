"""The notebooks, run in turn and gathered into a report."""
