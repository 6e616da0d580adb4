"""One file for each command. None imports another, except `run` and `demo`."""
