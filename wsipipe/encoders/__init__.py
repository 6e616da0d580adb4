"""Turns pixels into features."""
