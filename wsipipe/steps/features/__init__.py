"""From patches, or from another tool's files, to stored features."""
