"""Starting, watching and stopping processes. Nothing here imports torch or vLLM until a rank runs."""
