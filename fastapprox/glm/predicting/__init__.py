"""From a posterior and new rows to predictions."""
