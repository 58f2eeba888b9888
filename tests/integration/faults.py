"""What the tests of faults share: ranks started one by one, and streams that check their tokens."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from prometheus_client.parser import text_string_to_metric_families

from afdserve.vllm_plugin.command_lines import AFD
from tests.e2e import parity
from tests.toy import eventually

PROMPTS = [prompt[:20] for prompt in parity.token_prompts()[:8]]
TOKENS = 48


def settings(**afd):
    afd = {"connector_extra_config": {"peer_timeout_s": 2}, **afd}
    return ["--additional-config", json.dumps({"afd": afd})]


class Streams:
    """Repeats eight streams until it is left, then checks every one against an undisturbed run."""

    def __init__(self, servers, model):
        self._client = openai.OpenAI(base_url=f"{servers.url}/v1", api_key="none", max_retries=0)
        self._model, self._done, self._pool = str(model), threading.Event(), ThreadPoolExecutor(8)
        self.arrivals = []

    def stream(self, prompt, length=TOKENS, cancel_at=None):
        """The tokens of one request, which hangs up once it has `cancel_at` of them."""
        tokens = []
        with self._client.completions.create(
            model=self._model, prompt=prompt, max_tokens=length, temperature=0, stream=True,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        ) as chunks:  # fmt: skip
            while (cancel_at is None or len(tokens) < cancel_at) and (chunk := next(chunks, None)):
                tokens += chunk.choices[0].token_ids
                self.arrivals.append(time.monotonic())
        return tokens

    def _repeat(self, prompt, wanted):
        for count in itertools.count(1):
            assert self.stream(prompt) == wanted
            if self._done.is_set():
                return count

    def __enter__(self):
        undisturbed = list(self._pool.map(self.stream, PROMPTS))
        assert all(len(tokens) == TOKENS for tokens in undisturbed)
        self._runs = list(map(self._pool.submit, [self._repeat] * 8, PROMPTS, undisturbed))
        self.flowing()
        return self

    def flowing(self):
        """Wait until more tokens have arrived than could have been on their way."""
        mark = len(self.arrivals) + 40
        eventually(lambda: len(self.arrivals) > mark or any(run.done() for run in self._runs), 400)

    def __exit__(self, kind, *exception):
        self._done.set()
        if kind is None:
            print(f"{sum(run.result(400) for run in self._runs)} streams were whole and equal")


def start_ffn(servers, model, rank, *flags):
    where = ["--rank", rank, "--afd-port", servers.afd_port, "--device", servers.device]
    return servers.start(f"ffn {rank}", [*AFD, "ffn", model, *where, *flags])


def attention_only(servers, model, *flags):
    ports = ["--afd-port", servers.afd_port, "--port", servers.port]
    child = servers.start("attention", [*AFD, "serve", model, "--ffn", 0, *ports, *flags])
    servers.wait(servers.healthy)
    return child


def shared_memory(process):
    """The name and size of each shared mapping."""
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{process.pid}/maps") as maps:
        for span, mode, _, _, _, *name in map(str.split, maps):
            if mode.endswith("s"):
                start, stop = (int(address, 16) for address in span.split("-"))
                yield " ".join(name), stop - start


def samples(text):
    """Each metric on a page of `/metrics`, summed over its labels."""
    totals = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals
