"""From a user's table to columns: frames, formulas, factors and labels."""
