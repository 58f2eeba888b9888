"""Resident experts: an attention device's spare memory as a cache in front of the shards."""
