"""Learning a regression's hyperparameters: their evidence, its mode, and the integral."""
