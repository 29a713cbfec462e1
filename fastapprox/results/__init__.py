"""A fit as users see it."""
