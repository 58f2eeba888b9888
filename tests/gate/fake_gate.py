"""The real runner on fake servers, with short waits: a command, and a pytest plugin."""

import json
import os
import sys
from pathlib import Path

from afdserve import doctor
from afdserve.launch import supervisor
from afdserve.monitor.status import Status
from tests.e2e import cache, launches, process_utils, ranks, runner, trial
from tests.worker_ports import keep_to_own_ports


def read_status(config):
    files = sorted(Path(os.environ["FAKE_STATE"]).glob(f"*-{config.port}.json"))
    return Status([entry for file in files for entry in json.loads(file.read_text())])


launches.VLLM = (sys.executable, "-S", str(Path(__file__).with_name("fake_vllm.py")))
cache.CHECKPOINTS = trial.EVALUATOR = "tests.gate.fake_tools"
ranks.read_status = read_status
installed = doctor.installed
doctor.installed = lambda *names: installed(*names) or "0"  # The fake evaluator needs no lm-eval.
doctor.RANK_BYTES = 0
process_utils.POLL_S, process_utils.GRACE_S = 0.02, float(os.environ["FAKE_GRACE_S"])
supervisor.STRAGGLER_S = 0.2
trial.HEARTBEAT_LAG_S, trial.SETTLE_S = 0.05, 0.4

if __name__ == "__main__":
    keep_to_own_ports()
    sys.exit(runner.main())
