"""The FFN rank: a stateless service that computes one shard of the routed experts."""
