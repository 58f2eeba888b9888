"""A portable CPU platform, in plain torch, on which vLLM's official (CUDA) wheel runs."""
