"""From a Python function to a Program: a small, immutable graph that needs no GPU."""
