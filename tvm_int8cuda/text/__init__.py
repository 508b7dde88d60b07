"""From a text model's name to its vectors and scores."""
