"""Real servers for the integration tests, started as a user would start them."""

import contextlib
import os
import time
import urllib.request

from afdserve.backends.devices import cpu_environment
from afdserve.config import Endpoint, parse_config
from afdserve.launch.serve import answers_health
from afdserve.launch.supervisor import Supervisor
from afdserve.monitor.status import read_status
from afdserve.ports import reserve_ports
from afdserve.vllm_plugin.command_lines import AFD, VLLM, has_flag, plugin_environment
from tests.e2e import parity
from tests.integration.oracle import transformers_traces

START_TIMEOUT_S = 480
SMALL = ["--dtype", "float32", "--max-model-len", "1024", "--kv-cache-memory-bytes", "256M"]
DBO = ["--enable-dbo", "--dbo-decode-token-threshold", "2", "--dbo-prefill-token-threshold", "2"]


class Servers(contextlib.ExitStack):
    """An API port, a spare one, and FFN ports, with the processes that use them."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.device = device
        self.port = self.enter_context(reserve_ports(10))
        self.spare_port, self.afd_port = self.port + 1, self.port + 2
        self.url = f"http://127.0.0.1:{self.port}"
        self.lines = []
        self.supervisor = self.enter_context(Supervisor())

    def start(self, name, command, **env):
        def log(line):
            self.lines.append(line)
            print(line)

        cpu = cpu_environment(beside_accelerators=False) if self.device == "cpu" else {}
        env = {**plugin_environment(os.environ), **cpu, **env}
        return self.supervisor.start(name, [str(word) for word in command], env, log)

    def afd_serve(self, model, *flags):
        ports = ["--port", self.port, "--afd-port", self.afd_port]
        if self.device != "cpu" and not has_flag(list(map(str, flags)), "--ffn-devices"):
            ports += ["--ffn-devices", self.device]  # Or a small model would be served whole.
        child = self.start("afd serve", [*AFD, "serve", model, *ports, *flags])
        self.wait(lambda: self.logged("afd: serving"))
        return child

    def vllm_serve(self, model, *flags, port=None):
        where = ["--host", "127.0.0.1", "--port", port or self.port]
        return self.start("vllm serve", [*VLLM, "serve", model, *where, *flags])

    def get(self, path, port=None):
        with urllib.request.urlopen(f"http://127.0.0.1:{port or self.port}{path}", timeout=30) as r:
            return r.read().decode()

    def healthy(self, port=None):
        return answers_health(Endpoint("127.0.0.1", port or self.port))

    def logged(self, text):
        return any(text in line for line in self.lines)

    def wait(self, condition):
        deadline = time.monotonic() + START_TIMEOUT_S
        while not condition():
            for child in self.supervisor.children:
                assert child.alive, child.describe_exit()
            assert time.monotonic() < deadline, f"not ready after {START_TIMEOUT_S} s"
            time.sleep(0.5)

    def status(self):
        time.sleep(0.6)  # Attention ranks report with each heartbeat.
        return read_status(parse_config({"port": self.afd_port}))

    def assert_matches_transformers(self, model, prompts=None, **options):
        served = parity.collect(self.url, prompts or parity.token_prompts(), **options)
        result = parity.compare(transformers_traces(model, served), served, "float32")
        print(result)
        assert not result.problems and not result.diverged
        return served

    def assert_every_rank_worked(self, attention, ffn, transport, *counters):
        status = self.status()
        assert [entry["rank"] for entry in status.of("attention")] == list(range(attention))
        assert [entry["shard"] for entry in status.of("ffn")] == list(range(ffn))
        assert all(entry["tokens"] > 0 for entry in status.of("ffn"))
        for entry in status.of("attention"):
            assert (entry["state"], entry["transports"]) == ("ready", [transport])
            assert all(entry[counter] > 0 for counter in ("steps", *counters)), entry
        return status
