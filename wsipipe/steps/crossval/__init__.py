"""From features and labels to a model's folder."""
