"""Accuracy benchmarks, which only full-size runs use."""
