"""From a stored model to a slide's score and maps."""
