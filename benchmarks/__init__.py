"""Benchmarks of speed and accuracy. docs/benchmarks.md has the results."""
