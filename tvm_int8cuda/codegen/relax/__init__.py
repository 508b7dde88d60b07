"""The front end for today's TVM."""
