"""Facts that hold for every input, which rewrites rest on. Nothing here changes a graph."""
