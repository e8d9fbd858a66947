"""Benchmarks against the fastest peers, measured side by side."""
