"""One file for each command that is not a training stage."""
