"""What the command does: it runs the notebooks, renders them, and checks a machine."""
