"""One adapter for each peer.

A regression adapter has ``solvers(problem)``, which lists the peer's ways to find the mode as
`bench.harness.Solver`s. Each returns coefficients in our order: the intercept first.
"""
