"""Models and priors."""
