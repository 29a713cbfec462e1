"""Hyperparameters: their priors, the evidence's gradient in them, and the step to take."""
