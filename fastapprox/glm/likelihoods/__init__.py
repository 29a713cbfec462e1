"""What a family must supply, and the likelihood that joins one to the rows."""
