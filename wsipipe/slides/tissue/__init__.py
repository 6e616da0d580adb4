"""Finds tissue and ink, and applies the regions that users draw."""
