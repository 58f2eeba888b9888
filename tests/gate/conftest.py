import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import psutil
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from tests.e2e.settings import ROOT, VARIABLES

FAKE_GATE = "tests.gate.fake_gate"


@pytest.fixture
def closed_url():
    """A loopback port that stays bound, and so refuses every connection."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No setting of the developer's, and no way to the real hub."""
    for name in (*VARIABLES, "HF_TOKEN", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def serve():
    """`serve(answer)` is the URL of a server that replies with `answer(path, body)`."""
    with contextlib.ExitStack() as stack:

        def start(answer):
            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    status, reply = answer(self.path, json.loads(body or "null"))
                    self.send_response(status)
                    self.send_header("Content-Type", "application/json")
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

                do_POST = do_GET

                def log_message(self, *arguments):
                    pass

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}"

        yield start


@pytest.fixture
def gsm8k_dir(tmp_path):
    """Nine test samples and twelve to draw shots from. Sample n has the answer n."""
    folder = tmp_path / "gsm8k"
    folder.mkdir()
    for split, numbers in (("test", range(9)), ("train", range(100, 112))):
        rows = [{"question": f"What is {n}?", "answer": f"Easy.\n#### {n}"} for n in numbers]
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder


@pytest.fixture
def model_dir(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text('{"num_experts": 8}')
    save_file({"w": numpy.zeros(250, "float32")}, folder / "model.safetensors")
    return folder


class Gate:
    """Runs the runner as a process of its own, on fake servers."""

    def __init__(self, folder):
        self.state, self.results = folder / "state", folder / "results"
        self.state.mkdir()
        self.env = {"AFD_E2E_BACKEND": "cpu", "AFD_E2E_SIZE": "mini", "FAKE_GRACE_S": "10"}
        self.env |= {"AFD_E2E_RESULTS": str(self.results), "FAKE_STATE": str(self.state)}
        self.env |= {"AFD_E2E_TIMEOUT_S": "30", "VLLM_PLUGINS": "afd"}

    def start(self, *arguments, faults="", module=FAKE_GATE, **env):
        return subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=ROOT,
            env={**os.environ, **self.env, "FAKE_FAULTS": faults, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def finish(self, process):
        """Its exit status. Whatever the outcome, it must have left no process."""
        self.output = process.communicate(timeout=60)[0]
        assert self.survivors() == []
        return process.returncode

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("FAKE_STATE") == str(self.state):
                    found.append(process)
        return found

    def events(self, kind):
        """Who did `kind`, in order."""
        path = self.state / "events"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split()[1] for line in lines if line.startswith(f"{kind} ")]

    def wait_for(self, kind, who):
        deadline = time.monotonic() + 30
        while who not in self.events(kind):
            assert time.monotonic() < deadline, f"no {kind} of {who}"
            time.sleep(0.02)

    def report(self, folder="*"):
        (path,) = self.results.glob(f"{folder}/report.json")
        return json.loads(path.read_text(), parse_constant=pytest.fail)

    def failure(self, *arguments, **options):
        """The problems of a run that must fail."""
        assert self.run(*arguments, **options) == 1, self.output
        assert self.report()["outcome"] == "failed"
        return "\n".join(self.report()["problems"])


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    for process in gate.survivors():
        process.kill()


@pytest.fixture
def full_gate(gate, model_dir, gsm8k_dir):
    gate.env |= {"AFD_E2E_SIZE": "full", "AFD_CPU_E2E_MODEL": str(model_dir)}
    gate.env |= {"AFD_GSM8K_DIR": str(gsm8k_dir)}
    return gate
