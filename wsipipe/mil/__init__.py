"""Multiple-instance learning. Sees tensors, never paths."""
