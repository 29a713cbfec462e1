"""Compiled code: arrays in, arrays out. Private to fastapprox."""
