"""Labels, splits and statistics."""
