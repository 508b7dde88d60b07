"""Fetching and exporting the example models. No weights are kept here."""
