"""From a region of the graph to a Program."""
