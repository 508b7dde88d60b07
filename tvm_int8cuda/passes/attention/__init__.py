"""Fuses attention, with its masks, rotary positions and projections."""
