"""What the scenarios of a run share, made once however many processes ask for it."""

import hashlib
import json
import shutil
import socket
from pathlib import Path

from afdserve import doctor
from tests.e2e import checkpoints, parity
from tests.e2e.launches import baseline_launch
from tests.e2e.process_utils import GateFailure, Ports, tool

CHECKPOINTS = "tests.e2e.checkpoints"
DOWNLOADS = "tests.e2e.downloads"


def _digest(*parts):
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:12]


class Cache:
    def __init__(self, folder, plan, processes):
        self._folder, self._plan, self._processes = folder, plan, processes
        self._versions = doctor.versions(plan.settings.backend)

    def locked(self, path, timeout_s):
        return self._processes.locked(path.with_suffix(".lock"), path.stem, timeout_s)

    def _made(self, name, launch):
        """The folder that `launch(folder)` fills. It appears whole or not at all."""
        folder, timeout_s = self._folder / name, self._plan.timeout_s
        with self.locked(folder, timeout_s):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                self._processes.run(launch(partial), timeout_s)
                partial.rename(folder)
        return folder

    def model(self, *, wrong_expert=False):
        """The folder of the checkpoint to serve."""
        plan = self._plan
        if plan.full:
            if doctor.local_model(plan.model) is None:
                download = tool("model-download", DOWNLOADS, "model", plan.model)
                self._processes.run(download, plan.timeout_s)
            if (folder := doctor.local_model(plan.model)) is None:
                raise GateFailure(f"{plan.model} has no safetensors weights. Give a local copy.")
            return folder.resolve()
        flags = ["--swap-expert"] if wrong_expert else []
        if plan.settings.size == "wide":
            flags += ["--wide"]
            if plan.settings.backend == "gpu":
                flags += ["--device", f"cuda:{plan.baseline_devices[0]}"]
        key = _digest(flags, self._versions, Path(checkpoints.__file__).read_text())
        name = "wrong-checkpoint" if wrong_expert else "checkpoint"
        return self._made(
            f"{name}-{plan.suite.name}-{plan.settings.size}-{key}",
            lambda folder: tool(name, CHECKPOINTS, plan.suite.name, folder, *flags),
        )

    def gsm8k(self):
        """The folder of train.jsonl and test.jsonl."""
        return self._plan.settings.gsm8k_dir or self._made(
            "gsm8k", lambda folder: tool("gsm8k-download", DOWNLOADS, "gsm8k", folder)
        )

    def baseline_path(self, model):
        """Its name changes with anything that could change the baseline's answers."""
        files = [
            (file.name, file.stat().st_size, file.stat().st_mtime_ns)
            for file in sorted(model.iterdir())
            if file.is_file()
        ]
        launch = baseline_launch(self._plan, model, Ports(0, 0, 0))
        method = Path(parity.__file__).read_text()
        key = _digest(files, launch, self._versions, socket.gethostname(), method)
        return self._folder / f"baseline-{self._plan.suite.name}-{key}.json"
