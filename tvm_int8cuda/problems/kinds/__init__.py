"""One file for each kind of problem, or for a few that belong together."""
