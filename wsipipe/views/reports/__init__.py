"""A model's report."""
