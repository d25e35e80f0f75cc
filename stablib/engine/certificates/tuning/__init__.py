"""Heuristics that propose radii and multipliers to `stablib.engine.certificates.core`.

They prove nothing. A wrong line here costs tightness or time, or raises. The core says what it
checks, and the one thing that it takes on trust.
"""
