"""Ranks in network namespaces of their own, joined by a bridge. Needs root and iproute2."""

import contextlib
import ctypes
import os
import re
import shlex
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from afdserve.config import parse_config
from afdserve.monitor.status import read_status
from afdserve.vllm_plugin.command_lines import AFD
from tests.integration.faults import Streams, settings
from tests.integration.servers import SMALL, Servers

pytestmark = [pytest.mark.engine, pytest.mark.slow]
RECIPE = Path(__file__).parents[2] / "docs" / "connectors.md"
CLONE_NEWNET = 0x40000000


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, timeout=30)


class Hosts(contextlib.ExitStack):
    """Host n has the address `address(n)`. The bridge is in a namespace too, so nothing leaks."""

    def __init__(self, count):
        super().__init__()
        self._switch = self._namespace("switch")
        ip(f"-n {self._switch} link add bridge0 up type bridge")
        self.names = [self._namespace(host) for host in range(count)]
        for host, name in enumerate(self.names):
            ip(f"-n {name} link add eth0 type veth peer name port{host} netns {self._switch}")
            ip(f"-n {self._switch} link set port{host} master bridge0 up")
            ip(f"-n {name} address add {self.address(host)}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")

    def _namespace(self, label):
        name = f"afd-{os.getpid()}-{label}"
        ip(f"netns add {name}")
        self.callback(ip, f"netns delete {name}")
        return name

    @staticmethod
    def address(host):
        return f"192.0.2.{host + 1}"

    def on(self, host, command):
        return ["ip", "netns", "exec", self.names[host], *command]

    def set_cable(self, host, state):
        ip(f"-n {self._switch} link set port{host} {state}")

    def run(self, host, function):
        """Call `function` on a thread that lives on `host`, as do the threads it starts."""

        def moved():
            with open(f"/run/netns/{self.names[host]}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(moved).result()


def recipe(heading, variables):
    """The `afd serve` command that docs/connectors.md gives under the comment `heading`."""
    (line,) = re.findall(rf"# {heading}.*\n(afd serve .*)", RECIPE.read_text().replace("\\\n", ""))
    words = shlex.split(re.sub(r"\$(\w+)", lambda name: str(variables[name[1]]), line))
    return [*AFD, *words[1:], *SMALL]


def test_2a2f_with_a_namespace_for_each_rank_and_a_link_that_is_cut(checkpoint, monkeypatch):
    monkeypatch.setenv("AFD_TOKEN", "a secret for this test")
    model = checkpoint("qwen3_moe")
    with Hosts(4) as hosts, Servers() as servers:
        endpoints = ",".join(f"{hosts.address(2 + rank)}:1239" for rank in range(2))
        common = {"MODEL": model, "ENDPOINTS": endpoints, "SHARDS": 2, "RANKS": 2, "HERE": 1}
        common |= {"HEAD": hosts.address(0), "FIRST": 1}
        for rank in range(2):
            command = recipe("Each FFN host", {**common, "OWN_RANKS": rank})
            servers.start(f"ffn {rank}", hosts.on(2 + rank, command))
        for host, heading in enumerate(["The first attention host", "Each further attention host"]):
            command = [*recipe(heading, common), *settings()]
            servers.start(heading, hosts.on(host, command), VLLM_HOST_IP=hosts.address(host))
        servers.port, servers.url = 8000, "http://127.0.0.1:8000"

        def status():
            time.sleep(0.6)
            return read_status(parse_config({"ffn_endpoints": endpoints}))

        def check():
            servers.status = status
            servers.wait(servers.healthy)
            servers.assert_matches_transformers(model, engines=2)
            servers.assert_every_rank_worked(2, 2, "network")
            with Streams(servers, model) as streams:
                for seconds in (0.5, 6):  # Shorter and longer than `peer_timeout_s`.
                    hosts.set_cable(3, "down")
                    time.sleep(seconds)
                    hosts.set_cable(3, "up")
                    streams.flowing()
            assert sum(entry["failovers"] for entry in status().of("attention")) > 0

        hosts.run(0, check)
