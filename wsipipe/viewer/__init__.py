"""The local viewer: its server, its page and its script."""
