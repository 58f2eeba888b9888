"""`afd serve`: start this host's ranks, say when they are ready, and stop them together."""

import http.client
import json
import shlex
import sys
import threading
import time
from collections.abc import Callable

from afdserve.config import Endpoint
from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.handshake import check_may_listen
from afdserve.health import serve_health
from afdserve.launch.commands import plugin_environment
from afdserve.launch.deployment import Deployment, Launch
from afdserve.launch.supervisor import Child, StopRequest, Supervisor
from afdserve.logs import log
from afdserve.ports import check_free
from afdserve.status import ask_rank

POLL_S = 0.2
PROGRESS_S = 15.0
ATTENTION_GRACE_S = 5.0
FFN_GRACE_S = 2.0
MAX_RESTARTS = 5
RESTART_WINDOW_S = 600.0

_printing = threading.Lock()


def _say(text: str) -> None:
    with _printing:
        print(text, flush=True)


def _dialable(endpoint: Endpoint) -> Endpoint:
    return Endpoint(
        {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host, endpoint.host), endpoint.port
    )


def answers_health(endpoint: Endpoint) -> bool:
    connection = http.client.HTTPConnection(*_dialable(endpoint), timeout=1.0)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def preflight(deployment: Deployment) -> None:
    endpoints = [deployment.config.endpoint(rank) for rank in deployment.ffn]
    for endpoint in endpoints:
        check_may_listen(endpoint.host)
        check_free(endpoint, "--afd-port")
    if deployment.http is not None:
        if deployment.http.port in [endpoint.port for endpoint in endpoints]:
            raise ConfigError(
                f"Port {deployment.http.port} is wanted for both HTTP and an FFN rank. Change "
                "--port or --afd-port."
            )
        check_free(deployment.http, "--port")


class Launcher:
    def __init__(self, deployment: Deployment, supervisor: Supervisor) -> None:
        self._deployment, self._supervisor = deployment, supervisor
        self._ffn = {rank: self._start(launch) for rank, launch in deployment.ffn.items()}
        self._attention = deployment.attention and self._start(deployment.attention)
        self._restarts: dict[int, list[float]] = {rank: [] for rank in self._ffn}
        self._due: dict[int, float] = {}

    def _start(self, launch: Launch) -> Child:
        log.debug("Starting %s: %s", launch.name, shlex.join(launch.command))
        return self._supervisor.start(
            launch.name,
            launch.command,
            {**plugin_environment(), **launch.env},
            lambda line: _say(f"{launch.name:<9} | {line}") if line.strip() else None,
        )

    def unready_ffn(self) -> list[str]:
        config = self._deployment.config
        return [
            child.name
            for rank, child in list(self._ffn.items())
            if ask_rank(config, rank)[0]["state"] != "ready"
        ]

    def _unready(self) -> list[str]:
        http, names = self._deployment.http, self.unready_ffn()
        tls = self._deployment.attention and "--ssl-certfile" in self._deployment.attention.command
        if self._attention and http and not tls and not answers_health(http):
            names.append(self._attention.name)
        return names

    def wait_until_ready(self, stopping: Callable[[], object]) -> None:
        started = time.monotonic()
        report_at = started + PROGRESS_S
        while not stopping():
            for child in self._supervisor.children:
                if not child.alive:
                    raise AfdError(child.describe_exit())
            if not (names := self._unready()):
                self._announce(time.monotonic() - started)
                return
            if time.monotonic() > report_at:
                log.info("Starting (%.0f s): waiting for %s", report_at - started, ", ".join(names))
                report_at += PROGRESS_S
            time.sleep(2 * POLL_S)

    def _announce(self, seconds: float) -> None:
        deployment = self._deployment
        if deployment.attention is None or deployment.http is None:
            _say(f"afd: ready after {seconds:.0f} s. Ctrl-C stops it.")
            return
        body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 40})
        _say(
            f"\nafd: serving {deployment.model} after {seconds:.0f} s. Ctrl-C stops it. Try:\n\n"
            f"  curl http://{_dialable(deployment.http)}/v1/chat/completions "
            f"-H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
        )

    def watch(self, stopping: Callable[[], object]) -> None:
        while not stopping():
            if self._attention and not self._attention.alive:
                raise AfdError(self._attention.describe_exit())
            for rank, child in self._ffn.items():
                if rank not in self._due and not child.alive:
                    self._schedule_restart(rank, child)
                elif self._due.get(rank, float("inf")) < time.monotonic():
                    del self._due[rank]
                    self._ffn[rank] = self._start(self._deployment.ffn[rank])
            time.sleep(POLL_S)

    def _schedule_restart(self, rank: int, child: Child) -> None:
        now, reason = time.monotonic(), child.describe_exit()
        recent = [at for at in self._restarts[rank] if now - at < RESTART_WINDOW_S]
        if self._deployment.config.connector == "collective":
            raise AfdError(f"{reason} The collective connector cannot recover from that.")
        if len(recent) >= MAX_RESTARTS:
            raise AfdError(f"{child.name} failed again after {MAX_RESTARTS} restarts: {reason}")
        self._supervisor.stop([child], 0)
        delay = 2 ** len(recent) - 1
        log.warning("%s Restarting %s in %d s.", reason, child.name, delay)
        self._restarts[rank], self._due[rank] = [*recent, now], now + delay

    def stop(self) -> None:
        """Attention first, so that its last requests still find their experts."""
        attention = [self._attention] if self._attention else []
        killed = self._supervisor.stop(attention, ATTENTION_GRACE_S).killed
        killed += self._supervisor.stop(list(self._supervisor.children), FFN_GRACE_S).killed
        if killed:
            log.warning("Killed %s, which did not stop in time.", ", ".join(killed))


def serve(deployment: Deployment) -> int:
    """Returns the exit status."""
    preflight(deployment)
    for note in deployment.config.notes:
        log.warning(note)
    with StopRequest.listening() as request, Supervisor() as supervisor:
        launcher = Launcher(deployment, supervisor)
        try:
            if deployment.attention is None and deployment.http is not None:
                serve_health(deployment.http, "--port", lambda: not launcher.unready_ffn())
            launcher.wait_until_ready(lambda: request.signal)
            launcher.watch(lambda: request.signal)
        finally:
            launcher.stop()
    print("afd: stopped.", file=sys.stderr)
    return 0
