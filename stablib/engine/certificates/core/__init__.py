"""The checks that every certificate passes. Read them beside docs/certificates.md.

The guarantee: take a network, a region around each input, and any numbers as multipliers. If a
module here reports a radius or a bound, it holds for every input of the region. The argument is in
exact arithmetic, for the graph that `stablib.engine.network` read. It is computed in float64, and
multipliers so large or small that rounding could matter are clamped or rejected.

Multipliers come in through a `Proposer`. Poor ones, even negative, infinite or NaN, give a weak
bound or none, and a wrong shape or index raises. So does a proposer that changes what it is handed.
One thing is taken on trust: that tuning works on a proof through its methods, and assigns to none
of its fields. Nothing here imports `stablib.engine.certificates.tuning`.

    guard       the check that tuning only reads
    curves      how far a curved activation can rise above a line
    sectors     what one activation can do within limits on its input
    backward    a linear function of the scores, carried back to the input
    matrices    eigenvalue bounds that a Cholesky factorisation confirms
    generators  an ellipsoid, taken through linear layers
    ellipsoid   how far each neuron can move, within an l2 ball
    energy      how far each score gap can close, given that
    semidefinite  the same for ReLUs, with all layers weighed at once
    ball        those together: the l2 certificate
    cube        CROWN: the l-infinity certificate
    cases       the same, with neurons split into cases
    operators   a Lipschitz constant of each layer
    eclipse     a better one for a run of dense layers
"""
