"""`afd bench`: each role measured alone, beside vLLM and the hardware's floor."""
