"""The package's logger. It has its own handler because vLLM configures only its own."""

import logging
import os

log = logging.getLogger("afdserve")
if not log.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(
        logging.Formatter("%(levelname)s %(asctime)s [afd] %(message)s", "%m-%d %H:%M:%S")
    )
    log.addHandler(_handler)
    log.setLevel(os.environ.get("AFD_LOG_LEVEL", "INFO").upper())
    log.propagate = False
