"""Input checks, and one row source for each storage."""
