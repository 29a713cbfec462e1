"""From the columns and the stated priors to the parts of a regression."""
