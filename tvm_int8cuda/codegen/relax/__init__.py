"""The front end for TVM 0.27."""
