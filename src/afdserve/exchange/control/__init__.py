"""The control connection: messages, the handshake, and the checkpoint's fingerprint."""
