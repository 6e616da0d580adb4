"""Metrics, intervals, calibration, survival and the site audit. It reads no file."""
