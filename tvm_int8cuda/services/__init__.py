"""Embedding a corpus and serving embeddings, on one GPU or on a Ray cluster."""
