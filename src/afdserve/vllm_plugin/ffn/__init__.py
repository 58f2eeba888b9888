"""An FFN rank: as much of vLLM as loads a shard of the experts."""
