"""Stands in for the checkpoint maker and the evaluator, with the faults named in FAKE_FAULTS."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

arguments, faults = sys.argv[1:], os.environ["FAKE_FAULTS"].split()
evaluating = arguments[0].startswith("http")
with Path(os.environ["FAKE_STATE"], "events").open("a") as events:
    events.write(f"start {'gsm8k' if evaluating else 'checkpoint'}\n")

if evaluating:
    if "gsm8k:dies" in faults:
        sys.exit("no such task")
    if "gsm8k:hangs" in faults:
        time.sleep(60)
    if "gsm8k:leaks" in faults:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.Popen(["sleep", "60"], start_new_session=True, **quiet)
    scores = {
        "samples": int(arguments[arguments.index("--limit") + 1]) - ("gsm8k:one-short" in faults),
        "strict_match": math.nan if "gsm8k:nan" in faults else 2 / 7,
        "flexible_match": 3 / 7,
    }
    if "gsm8k:silent" not in faults:
        Path(arguments[3], "gsm8k.json").write_text(json.dumps(scores))
else:
    Path(arguments[1]).mkdir()
    Path(arguments[1], "swapped" if "--swap-expert" in arguments else "right").touch()
    if "checkpoint:dies" in faults:
        sys.exit("disk full")
