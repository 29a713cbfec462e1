"""Why a regression has no fit, and when one that converged is still off."""
