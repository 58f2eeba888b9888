"""Benchmarks of whole servers. Run each with `python -m benchmarks.NAME --help`."""
