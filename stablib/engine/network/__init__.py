"""A caller's model, checked and read as layers."""
