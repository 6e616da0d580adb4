"""Draws pictures and pages."""
