"""The benchmarks' vLLM side."""
