"""The default prior on the fixed effects. `slopes.py` puts it together."""
