"""Reads pixels and finds tissue."""
