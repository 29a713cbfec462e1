"""Models given by any log density."""
