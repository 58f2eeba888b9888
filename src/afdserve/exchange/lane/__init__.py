"""A lane: its layout in memory, and each side's view of it."""
