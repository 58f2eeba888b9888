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
    log.propagate = False
    _level = os.environ.get("AFD_LOG_LEVEL", "").strip().upper() or "INFO"
    log.setLevel(logging.getLevelNamesMapping().get(_level, logging.INFO))
    if _level not in logging.getLevelNamesMapping():
        log.warning("AFD_LOG_LEVEL=%s is ignored. Use DEBUG, INFO, WARNING or ERROR.", _level)
