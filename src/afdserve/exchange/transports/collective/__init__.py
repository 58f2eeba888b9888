"""Rows are sent and received over two-rank process groups."""
