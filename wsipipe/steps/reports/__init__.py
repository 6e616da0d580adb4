"""From held-out predictions to metrics.json and a report."""
