"""Takes slides, feature sets and models out of a workspace."""
