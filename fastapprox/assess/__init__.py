"""How good an approximation is."""
