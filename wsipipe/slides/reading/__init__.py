"""Reads many windows of a level quickly."""
