"""`afd serve`: start this host's ranks, say when they are ready, and stop them together."""

import http.client
import json
import shlex
import ssl
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from afdserve.config import Endpoint
from afdserve.errors import AfdError, ConfigError
from afdserve.exchange.control.handshake import check_may_listen
from afdserve.exchange.transports import shares_lanes
from afdserve.launch.deployment import Deployment
from afdserve.launch.supervisor import Child, StopRequest, Supervisor
from afdserve.logs import log
from afdserve.monitor.health import serve_health
from afdserve.monitor.status import Status, ask_ranks, merge
from afdserve.ports import check_free
from afdserve.vllm_plugin.command_lines import plugin_environment
from afdserve.vllm_plugin.compat import check_version

POLL_S = 0.2
PROGRESS_S = 15.0
ATTENTION_GRACE_S = 4.0
FFN_GRACE_S = 2.0
FIRST_BACK_OFF_S = 1.0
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


def answers_health(endpoint: Endpoint, *, tls: bool = False) -> bool:
    connection = http.client.HTTPConnection(*_dialable(endpoint), timeout=1.0)
    if tls:  # It is our own child that answers, whatever name its certificate bears.
        trusting = ssl._create_unverified_context()
        connection = http.client.HTTPSConnection(
            *_dialable(endpoint), timeout=1.0, context=trusting
        )
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _check_not_spread(deployment: Deployment) -> None:
    """One `host` names every FFN rank, so a host that starts only some of them must be that one."""
    config = deployment.config
    if len(deployment.ffn) < len(config.endpoints()):
        try:
            check_free(Endpoint(config.bind_host or config.host, 0), "--afd-host")
        except ConfigError:
            raise ConfigError(
                f"This host starts some of the FFN ranks, but {config.host} is another. Where they "
                "span hosts, give every rank the list ffn_endpoints in place of host."
            ) from None


def preflight(deployment: Deployment) -> None:
    wanted = [(deployment.config.bind_endpoint(rank), "--afd-port") for rank in deployment.ffn]
    for endpoint, _ in wanted:
        check_may_listen(endpoint.host)
    if deployment.ffn and not deployment.config.ffn_endpoints:
        _check_not_spread(deployment)
    ffn_flag = "--ffn-http-port" if deployment.attention else "--port"
    servers = (deployment.http, "--port"), (deployment.ffn_http, ffn_flag)
    for server, flag in servers:
        if server is not None:
            if clash := [other for at, other in wanted if at.port == server.port]:
                raise ConfigError(
                    f"{flag} and {clash[0]} both want port {server.port}. Change one."
                )
            wanted.append((server, flag))
    for endpoint, flag in wanted:
        check_free(endpoint, flag)


class Launcher:
    def __init__(self, deployment: Deployment, supervisor: Supervisor) -> None:
        self._deployment, self._supervisor = deployment, supervisor
        launches = [*deployment.ffn.values(), deployment.attention]
        self._launches = {launch.name: launch for launch in launches if launch}
        self._children = {name: self._start(name) for name in self._launches}
        self._restarts: dict[str, list[float]] = {name: [] for name in self._launches}
        self._due: dict[str, float] = {}

    def _start(self, name: str) -> Child:
        launch = self._launches[name]
        log.debug("Starting %s: %s", name, shlex.join(launch.command))
        return self._supervisor.start(
            name,
            launch.command,
            {**plugin_environment(), **launch.env},
            lambda line: _say(f"{name:<9} | {line}") if line.strip() else None,
        )

    def ffn_status(self) -> Status:
        """Of this host's FFN ranks."""
        config = self._deployment.config
        if config.bind_host:  # The address that others dial may not lead back from here.
            bound = map(config.bind_endpoint, range(len(config.endpoints())))
            config = msgspec.structs.replace(config, ffn_endpoints=tuple(map(_dialable, bound)))
        return merge(ask_ranks(config, self._deployment.ffn))

    def _unready(self) -> list[str]:
        http, attention = self._deployment.http, self._deployment.attention
        ffn = self.ffn_status().of("ffn")
        names = [f"ffn {entry['rank']}" for entry in ffn if entry["state"] != "ready"]
        if attention and http and not answers_health(http, tls=self._deployment.tls):
            names.append(attention.name)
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
        scheme = "https" if deployment.tls else "http"
        _say(
            f"\nafd: serving {deployment.model} after {seconds:.0f} s. Ctrl-C stops it. Try:\n\n"
            f"  curl {scheme}://{_dialable(deployment.http)}/v1/chat/completions "
            f"-H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
        )

    def watch(self, stopping: Callable[[], object]) -> None:
        """Restart whatever dies. The other ranks keep running, with their weights."""
        while not stopping():
            for name, child in self._children.items():
                if name not in self._due and not child.alive:
                    self._schedule_restart(child)
                elif self._due.get(name, float("inf")) < time.monotonic():
                    del self._due[name]
                    self._children[name] = self._start(name)
            time.sleep(POLL_S)

    def _schedule_restart(self, child: Child) -> None:
        now, name, reason = time.monotonic(), child.name, child.describe_exit()
        recent = [at for at in self._restarts[name] if now - at < RESTART_WINDOW_S]
        if not shares_lanes(config := self._deployment.config):
            raise AfdError(f"{reason} The {config.connector} connector cannot recover from that.")
        if len(recent) >= MAX_RESTARTS:
            raise AfdError(f"{name} failed again after {MAX_RESTARTS} restarts: {reason}")
        self._supervisor.stop([child], 0)
        delay = FIRST_BACK_OFF_S * (2 ** len(recent) - 1)
        log.warning("%s Restarting %s in %.0f s.", reason, name, delay)
        self._restarts[name], self._due[name] = [*recent, now], now + delay

    def stop(self) -> None:
        """Attention first, so that the requests it is draining still find their experts."""
        supervisor, attention = self._supervisor, self._deployment.attention
        first = [
            child for child in supervisor.children if attention and child.name == attention.name
        ]
        killed = supervisor.stop(first, self._deployment.drain_s + ATTENTION_GRACE_S).killed
        killed += supervisor.stop(list(supervisor.children), FFN_GRACE_S).killed
        if killed:
            log.warning("Killed %s, which did not stop in time.", ", ".join(killed))


def serve(deployment: Deployment) -> int:
    """Returns the exit status."""
    preflight(deployment)
    check_version()
    deployment.checkpoint.fetch()
    for note in deployment.config.notes:
        log.warning(note)
    with StopRequest.listening() as request, Supervisor() as supervisor:
        launcher = Launcher(deployment, supervisor)
        try:
            if deployment.ffn_http is not None:
                serve_health(deployment.ffn_http, "--ffn-http-port", launcher.ffn_status)
            launcher.wait_until_ready(lambda: request.signal)
            launcher.watch(lambda: request.signal)
        finally:
            launcher.stop()
    print("afd: stopped.", file=sys.stderr)
    return 0
