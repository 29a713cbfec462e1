"""For each form of the covariance, how a regression's mode and precision are computed."""
