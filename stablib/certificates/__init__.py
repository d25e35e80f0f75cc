"""Lower bounds: proofs that no such point is near."""

from stablib.moved import released_names

__getattr__ = released_names(__name__)
