"""Starting, watching and stopping processes. Only a rank itself imports torch or vLLM."""
