"""What a notebook opens: its parameters, its tables and its look."""

from stablib.moved import released_names

__getattr__ = released_names(__name__)
