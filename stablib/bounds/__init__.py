"""Every theorem of both papers as a function that returns a `Bound`.

`stability` has paper A, `arc` paper B, and `comparators` the earlier bounds that paper B cites.
`geometry`, `isoperimetry` and `rademacher` compute the quantities that the theorems speak of.
"""
