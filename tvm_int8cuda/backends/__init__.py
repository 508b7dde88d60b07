"""The ways to run a problem. strategy.py chooses among them."""
