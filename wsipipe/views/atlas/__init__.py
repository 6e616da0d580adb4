"""The atlas of tissue patterns: its page and its tables."""
