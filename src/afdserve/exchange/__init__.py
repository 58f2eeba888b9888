"""Lanes, transports and the handshake between the two roles. Nothing here imports vLLM."""
