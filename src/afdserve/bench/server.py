"""Starts a server for a benchmark, and times its requests."""

import contextlib
import json
import os
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from typing import Any

from afdserve.config import DEFAULT_HOST, MAX_FFN_RANKS, Endpoint
from afdserve.errors import AfdError
from afdserve.launch.serve import answers_health
from afdserve.launch.supervisor import Child, Supervisor
from afdserve.ports import reserve_ports
from afdserve.vllm_plugin.command_lines import AFD, VLLM, plugin_environment

START_TIMEOUT_S = 900
MARGIN = 16
"""Untimed steps at either end, in which the requests of a batch join and leave."""
Prompt = list[int]


class Client:
    def __init__(self, port: int, lines: list[str], child: Child) -> None:
        self.port, self.lines, self.child = port, lines, child

    def _post(
        self, prompts: list[Prompt], tokens: int, engine: int | None = None, **more: Any
    ) -> HTTPResponse:
        body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        url = f"http://{DEFAULT_HOST}:{self.port}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body | more).encode(), headers)
        try:
            response: HTTPResponse = urllib.request.urlopen(request, timeout=600)
        except OSError as error:
            raise AfdError(f"A request failed ({error}). The server's log says why.") from None
        return response

    def complete(self, prompts: list[Prompt], tokens: int, engine: int | None = None) -> float:
        """The seconds that a batch of prompts takes to get `tokens` greedy tokens each."""
        started = time.perf_counter()
        with self._post(prompts, tokens, engine) as response:
            _check_count(json.load(response)["usage"]["completion_tokens"], tokens * len(prompts))
        return time.perf_counter() - started

    def token_times(self, prompt: Prompt, tokens: int) -> list[float]:
        """When each token of one streamed request arrived."""
        times: list[float] = []
        with self._post([prompt], tokens, stream=True, return_token_ids=True) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    choices = json.loads(line[6:]).get("choices", [])
                    times += [time.perf_counter()] * sum(len(x["token_ids"]) for x in choices)
        _check_count(len(times), tokens)
        return times

    def step_seconds(self, prompts: list[Prompt], steps: int) -> float:
        """The mean decode step at this batch size, timed on one request while all are running."""
        with ThreadPoolExecutor(1) as pool:
            others = prompts[1:] and pool.submit(self.complete, prompts[1:], steps + 2 * MARGIN)
            times = self.token_times(prompts[0], steps + 2 * MARGIN)
            if others:
                others.result()
        return (times[MARGIN + steps] - times[MARGIN]) / steps


def _check_count(made: int, wanted: int) -> None:
    if made != wanted:
        raise AfdError(f"The server gave {made} tokens of {wanted}. Its log says why.")


@contextlib.contextmanager
def server(model: str, flags: Sequence[object], *, split: bool) -> Iterator[Client]:
    """`afd serve` if `split`, else plain `vllm serve`. The log goes to standard error."""
    lines: list[str] = []

    def log(line: str) -> None:
        lines.append(line)
        print(line, file=sys.stderr)

    with reserve_ports(1 + MAX_FFN_RANKS) as port, Supervisor() as supervisor:
        command = [*(AFD if split else VLLM), "serve", model, "--host", DEFAULT_HOST]
        words = ["--port", port, *(["--afd-port", port + 1] if split else []), *flags]
        command += map(str, words)
        child = supervisor.start("The server", command, plugin_environment(os.environ), log)
        deadline = time.monotonic() + START_TIMEOUT_S
        while not answers_health(Endpoint(DEFAULT_HOST, port)):
            if not child.alive:
                raise AfdError(child.describe_exit())
            if time.monotonic() > deadline:
                raise AfdError(f"The server was not up in {START_TIMEOUT_S} s. See its log.")
            time.sleep(0.3)
        yield Client(port, lines, child)
        supervisor.stop([child], 12)
