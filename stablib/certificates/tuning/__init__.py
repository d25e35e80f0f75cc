"""Heuristics that propose radii and multipliers to `stablib.certificates.core`.

They prove nothing. A wrong line here costs tightness or time, and cannot give a false certificate.
"""
