"""The tensors that a model reads and writes in place, whichever library they come from."""
