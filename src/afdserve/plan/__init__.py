"""`afd plan`: projects decode throughput from a config.json. It needs no GPU, torch or vLLM."""
