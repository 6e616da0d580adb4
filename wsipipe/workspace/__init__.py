"""Paths, file formats, freshness and the per-slide batch loop."""
