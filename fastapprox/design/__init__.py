"""The design matrix: blocks of rows, where they are stored, and passes over them."""
