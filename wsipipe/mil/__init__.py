"""Multiple-instance learning on tensors: networks, tasks and training. It never sees a path."""
