"""The ways to run a problem. registry.py lists them, and the strategy chooses among them."""
