"""How `afd serve` restarts and stops its ranks, with small scripts in their place."""

import sys
import time
import urllib.error
import urllib.request

import pytest

from afdserve.config import Endpoint, parse_config
from afdserve.errors import AfdError
from afdserve.launch import serve
from afdserve.launch.deployment import Deployment, Launch
from afdserve.launch.supervisor import Supervisor
from afdserve.monitor.health import serve_health
from afdserve.monitor.status import merge
from afdserve.ports import free_ports
from tests import toy

CRASH = "print('afd: error: Out of luck.'); raise SystemExit(1)"
WAIT = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep({linger}), print("left"), sys.exit()))
print("up")
time.sleep(120)
"""


@pytest.fixture
def launch(monkeypatch):
    """`launch(attention's script, the FFN rank's)` is a launcher, and the lines that they print."""
    lines = []
    monkeypatch.setattr(serve, "_say", lambda line: lines.append(" ".join(line.split())))
    monkeypatch.setattr(serve, "POLL_S", 0.01)
    monkeypatch.setattr(serve, "FIRST_BACK_OFF_S", 0.01)

    def start(*scripts, **settings):
        attention, ffn = (
            Launch(name, [sys.executable, "-Sc", script], {})
            for name, script in zip(("attention", "ffn 0"), scripts, strict=True)
        )
        config = parse_config({"port": free_ports(), **settings})
        deployment = Deployment("model", config, attention, {0: ffn}, None, None, 30)
        return serve.Launcher(deployment, supervisor), lines

    with Supervisor() as supervisor:
        yield start


def after(seconds):
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() > deadline


def test_a_rank_is_restarted_with_back_off_up_to_a_limit_and_the_other_is_not(launch, monkeypatch):
    delays = []
    monkeypatch.setattr(serve.log, "warning", lambda *words: delays.append(words[-1]))
    launcher, lines = launch(WAIT.format(linger=0), CRASH)
    with pytest.raises(AfdError, match="ffn 0 failed again after 5 restarts: Out of luck"):
        launcher.watch(after(60))
    assert delays == pytest.approx([0, 0.01, 0.03, 0.07, 0.15])
    assert sum("Out of luck" in line for line in lines) == 6
    assert [line for line in lines if "attention" in line] == ["attention | up"]


def test_old_deaths_do_not_count_against_the_limit(launch, monkeypatch):
    monkeypatch.setattr(serve, "RESTART_WINDOW_S", 0)
    monkeypatch.setattr(serve, "MAX_RESTARTS", 1)
    (launcher, lines), late = launch(WAIT.format(linger=0), CRASH), after(60)
    launcher.watch(lambda: len(lines) > 4 or late())
    assert len(lines) > 4


def test_on_collective_nothing_is_restarted(launch):
    launcher, _ = launch(WAIT.format(linger=0), CRASH, connector="collective")
    with pytest.raises(AfdError, match=r"Out of luck\. The collective connector cannot recover"):
        launcher.watch(after(60))


def test_a_death_during_start_up_ends_it(launch):
    launcher, _ = launch(WAIT.format(linger=0), CRASH)
    with pytest.raises(AfdError, match="Out of luck"):
        launcher.wait_until_ready(after(60))


def test_the_experts_stay_until_attention_has_drained(launch):
    launcher, lines = launch(WAIT.format(linger=0.5), WAIT.format(linger=0))
    toy.eventually(lambda: len(lines) == 2)
    launcher.stop()
    assert lines[2:] == ["attention | left", "ffn 0 | left"]


def test_health_is_200_only_while_the_rank_serves():
    with toy.Deployment() as d:
        rank, endpoint = d.ffn(), Endpoint("127.0.0.1", free_ports())
        server = serve_health(endpoint, "--http-port", lambda: merge([rank.report()]))
        d.callback(server.server_close)
        d.callback(server.shutdown)
        assert serve.answers_health(endpoint)
        rank.stop()
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"http://{endpoint}/health", timeout=30)


def test_the_launcher_asks_its_ranks_where_they_bind(launch):
    with toy.Deployment() as d:
        d.ffn()
        dialled = {"ffn_endpoints": f"127.0.0.3:{d.config.port}", "bind_host": "127.0.0.1"}
        launcher, _ = launch("", "", **dialled)
        assert [entry["state"] for entry in launcher.ffn_status().of("ffn")] == ["ready"]
