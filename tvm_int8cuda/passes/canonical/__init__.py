"""Rewrites every dialect and exporter's spelling into one form, so each fusion is written once."""
