"""An attention rank: vLLM's worker and model runner, with our additions."""
