"""Starts the tests' Python processes by forking one that has already imported torch or vLLM.

A fork has the pid, session, streams, command line, environment and exit status that a new
interpreter would have, so tests signal it and search for it as usual. Only its parent differs.
"""
