"""A regression's posterior, in the coordinates in which a sampler moves."""
