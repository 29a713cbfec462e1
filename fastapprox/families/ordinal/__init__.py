"""Ordinal regression, fitted as a logistic one on a row for each cutpoint next to a class."""
