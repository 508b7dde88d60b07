"""Computes only the real tokens of a padded batch."""
