"""Many runs, trained, measured and stored."""

from stablib.moved import released_names

__getattr__ = released_names(__name__)
