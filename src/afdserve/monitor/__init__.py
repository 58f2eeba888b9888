"""A deployment's status, metrics and health."""
