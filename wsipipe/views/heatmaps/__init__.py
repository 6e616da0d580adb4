"""Patch scores as a picture, and as files for other programs."""
