"""From a user's checkpoint and data file to the numbers of notebook 7."""
