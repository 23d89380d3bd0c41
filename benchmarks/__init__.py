"""Races against other loaders. Run `python -m benchmarks`."""
