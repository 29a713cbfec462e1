"""Searches and solvers that know no statistics."""
