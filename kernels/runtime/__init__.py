"""The compile cache and the thread pool."""
