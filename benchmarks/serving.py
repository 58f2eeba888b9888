"""Starts a server for a benchmark, and times its requests."""

import contextlib
import json
import os
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from afdserve.config import Endpoint
from afdserve.launch.commands import AFD, VLLM, plugin_environment
from afdserve.launch.serve import answers_health
from afdserve.launch.supervisor import Supervisor
from afdserve.ports import free_ports

HOST = "127.0.0.1"
START_TIMEOUT_S = 900
MARGIN = 16
"""Untimed steps at either end, in which the requests of a batch join and leave."""


class Client:
    def __init__(self, port, lines, child):
        self.port, self.lines, self.child = port, lines, child

    def _post(self, prompts, tokens, engine=None, **more):
        body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        url = f"http://{HOST}:{self.port}/v1/completions"
        request = urllib.request.Request(url, json.dumps(body | more).encode(), headers)
        return urllib.request.urlopen(request, timeout=600)

    def complete(self, prompts, tokens, engine=None):
        """The seconds that a batch of prompts takes to get `tokens` greedy tokens each."""
        started = time.perf_counter()
        with self._post(prompts, tokens, engine) as response:
            made = json.load(response)["usage"]["completion_tokens"]
        assert made == tokens * len(prompts), f"got {made} tokens"
        return time.perf_counter() - started

    def token_times(self, prompt, tokens):
        """When each token of one streamed request arrived."""
        times = []
        with self._post([prompt], tokens, stream=True, return_token_ids=True) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    count = len(json.loads(line[6:])["choices"][0]["token_ids"])
                    times += [time.perf_counter()] * count
        assert len(times) == tokens, f"got {len(times)} tokens"
        return times

    def step_seconds(self, prompts, steps):
        """The mean decode step at this batch size, timed on one request while all are running."""
        with ThreadPoolExecutor(1) as pool:
            others = prompts[1:] and pool.submit(self.complete, prompts[1:], steps + 2 * MARGIN)
            times = self.token_times(prompts[0], steps + 2 * MARGIN)
            if others:
                others.result()
        return (times[MARGIN + steps] - times[MARGIN]) / steps


@contextlib.contextmanager
def server(model, flags, *, split):
    """`afd serve` if `split`, else plain `vllm serve`. The log goes to standard error."""
    port, lines = free_ports(), []
    command = [*(AFD if split else VLLM), "serve", model, "--host", HOST, "--port", port, *flags]

    def log(line):
        lines.append(line)
        print(line, file=sys.stderr)

    with Supervisor() as supervisor:
        env = plugin_environment(os.environ)
        child = supervisor.start("server", [str(word) for word in command], env, log)
        deadline = time.monotonic() + START_TIMEOUT_S
        while not answers_health(Endpoint(HOST, port)):
            if not child.alive or time.monotonic() > deadline:
                raise SystemExit(child.describe_exit() if not child.alive else "start-up timed out")
            time.sleep(0.3)
        yield Client(port, lines, child)
        supervisor.stop([child], 12)
