"""Which backend and config run a problem, and the tuning records that decide it."""
