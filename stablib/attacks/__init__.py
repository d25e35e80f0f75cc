"""Upper bounds: points that the model labels differently."""

from stablib.moved import released_names

__getattr__ = released_names(__name__)
