"""From a slide to its grid of patches."""
