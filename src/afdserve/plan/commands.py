"""The commands that start a plan, for each of its hosts."""

import itertools
import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from afdserve.config import DEFAULT_API_PORT, DEFAULT_HOST, DEFAULT_PORT, Endpoint
from afdserve.errors import ConfigError
from afdserve.plan.layouts import Part, Plan
from afdserve.plan.load import CHUNK_LIMIT
from afdserve.plan.model import Model
from afdserve.plan.offload import Offloaded
from afdserve.plan.server import Server
from afdserve.plan.split import Split

RPC_PORT = 13345
SIDE_CHANNEL_PORT, SIDE_CHANNEL_PORTS = 5600, 256
GRAPH_TOKENS = 512
"""vLLM captures no larger graph unless it is told to."""
DBO_REQUESTS = 32
"""Nor does it split a smaller step."""
LONGEST = 8
"""A request may be so many times as long as the mean, if the cache holds that."""
KV_TRANSFER = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
Places = dict[int, list[int]]
"""A host's number -> the GPUs taken on it."""


class Hosts:
    """Hands out GPUs, filling one host of each kind of card before it takes another."""

    def __init__(self) -> None:
        self.cards: list[str] = []
        self._last: dict[str, tuple[int, int]] = {}

    def take(self, card: str, per_host: int, count: int, together: int = 1) -> Places:
        places: Places = defaultdict(list)
        for _ in range(count):
            host, used = self._last.get(card, (0, per_host))
            if used + together > per_host:
                host, used = len(self.cards), 0
                self.cards.append(card)
            places[host] += range(used, used + together)
            self._last[card] = host, used + together
        return places


class Copy(NamedTuple):
    parts: list[tuple[Part, Places]]
    pool: Places


class HostCommands(NamedTuple):
    host: str
    gpu: str
    commands: list[str]


def _span(numbers: Sequence[int]) -> str:
    return f"{numbers[0]}-{numbers[-1]}" if numbers[1:] else str(numbers[0])


def _place(plan: Plan, hosts: Hosts) -> Iterator[Copy]:
    first = plan.parts[0].run.server
    for _ in range(plan.copies):
        parts, pool = [], {}
        for part in sorted(plan.parts, key=lambda part: -part.run.server.gpus):
            server = part.run.server
            card = server.costs.gpu.name, server.costs.gpus_per_host
            parts += [
                (part, hosts.take(*card, server.gpus // server.tp, server.tp))
                for _ in range(part.servers)
            ]
        if isinstance(first, Split):
            costs = first.pool.costs
            card = costs.gpu.name + " (FFN)" * (costs is not first.costs), costs.gpus_per_host
            pool = hosts.take(*card, first.pool.ranks)
        yield Copy(parts, pool)


class Writer:
    def __init__(self, plan: Plan, source: str, model: Model, names: Sequence[str]) -> None:
        self._plan, self._source, self._config = plan, source, model.config
        hosts = Hosts()
        self._servers: Counter[int] = Counter()
        self._copies = list(_place(plan, hosts))
        if 0 < len(names) < len(hosts.cards):
            raise ConfigError(
                f"--hosts names {len(names)} hosts, and this layout needs {len(hosts.cards)}. "
                "Name them all."
            )
        names = names or [f"host{number}" for number in range(len(hosts.cards))]
        self._hosts = [HostCommands(*host, []) for host in zip(names, hosts.cards, strict=False)]

    def write(self) -> list[HostCommands]:
        for copy in self._copies:
            run = max((part.run for part, _ in copy.parts), key=lambda run: run.tokens)
            if not isinstance(server := run.server, Split):
                self._write_servers(copy, [])
            elif server.pool.is_far or copy.parts[1:]:
                self._write_with_pool(copy, server, run.tokens)
            else:
                ((devices,), (attention,)) = copy.pool.values(), copy.parts[0][1].values()
                moved = ["--ffn-devices", _span(devices), "--afd-port", DEFAULT_PORT + devices[0]]
                self._write_servers(copy, ["--ffn", len(devices), *moved * (attention[0] > 0)])
        return self._hosts

    def _add(self, host: int, words: Sequence[Any], **variables: Any) -> None:
        start = [f"{name}={shlex.quote(str(value))}" for name, value in variables.items()]
        start += ["afd" if self._plan.is_afd else "vllm", "serve"]
        has_media = "vision_config" in self._config or "text_config" in self._config
        words = [self._source, *words, *["--language-model-only"] * has_media]
        self._hosts[host].commands.append(" ".join([*start, shlex.join(map(str, words))]))

    def _write_with_pool(self, copy: Copy, server: Split, tokens: int) -> None:
        """The FFN ranks get commands of their own."""
        is_far, shards = server.pool.is_far, server.pool.ranks
        endpoints = ",".join(
            str(Endpoint(self._hosts[host].host if is_far else DEFAULT_HOST, DEFAULT_PORT + device))
            for host, devices in copy.pool.items()
            for device in devices
        )
        self._write_servers(copy, ["--ffn", 0, "--ffn-endpoints", endpoints])
        ranks = iter(range(shards))
        for host, devices in copy.pool.items():
            own = _span(list(itertools.islice(ranks, len(devices))))
            words = ["--attention", 0, "--ffn", shards, "--ffn-ranks", own]
            words += ["--ffn-devices", _span(devices), "--ffn-endpoints", endpoints]
            self._add(host, words + server.pool_flags(tokens))

    def _write_servers(self, copy: Copy, pool: list[Any]) -> None:
        for part, places in copy.parts:
            self._write_server(part, places, pool)
            self._servers.update(places.keys())

    def _limits(self, part: Part) -> list[Any]:
        run, costs = part.run, part.run.server.costs
        longest = round(costs.context * min(run.server.room(run.tokens), LONGEST))
        if isinstance(positions := self._config.get("max_position_embeddings"), int):
            longest = min(longest, positions)
        words = ["--max-num-seqs", run.batch, "--max-model-len", longest]
        words += ["--max-num-batched-tokens", run.tokens] * (run.tokens > run.batch)
        if run.batch > GRAPH_TOKENS and run.limit != CHUNK_LIMIT:
            words += ["--max-cudagraph-capture-size", run.batch]
        if run.server.dbo and run.batch < DBO_REQUESTS and run.limit != CHUNK_LIMIT:
            words += ["--dbo-decode-token-threshold", run.batch]
        return words + ["--kv-cache-dtype", "fp8"] * costs.is_fp8_cache

    def _share(self, server: Server, places: Places, host: int) -> list[Any]:
        """vLLM's flags for one host of a server that has several."""
        hosts = [*places]
        at, port = hosts.index(host), RPC_PORT + self._servers[hosts[0]]
        head = self._hosts[hosts[0]].host
        if server.stages > 1:
            words: list[Any] = [*server.whole(), "--nnodes", len(hosts), "--node-rank", at]
            return [*words, "--master-addr", head, "--master-port", port]
        first = sum(len(places[earlier]) for earlier in hosts[:at]) // server.tp
        words = ["--tensor-parallel-size", server.tp] * (server.tp > 1)
        words += ["--data-parallel-size", server.engines]
        words += ["--data-parallel-size-local", len(places[host]) // server.tp]
        words += ["--data-parallel-start-rank", first] * (at > 0)
        return [*words, "--data-parallel-address", head, "--data-parallel-rpc-port", port]

    def _write_server(self, part: Part, places: Places, pool: list[Any]) -> None:
        server = part.run.server
        for at, (host, devices) in enumerate(places.items()):
            earlier, words = self._servers[host], list[Any](server.whole())
            variables: dict[str, Any] = {}
            if len(places) > 1:
                words = self._share(server, places, host)
            elif pool:
                words = ["--attention", server.gpus]
                words += ["--tensor-parallel-size", server.tp] * (server.tp > 1)
            words += pool
            if at:
                words += ["--headless"]
            else:
                words += ["--host", "0.0.0.0"] * (len(self._hosts) > 1)
                words += ["--port", DEFAULT_API_PORT + earlier] * (earlier > 0)
            if devices[0] and self._plan.is_afd:
                words += ["--attention-devices", _span(devices)]
            elif devices[0]:
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, devices))
            if isinstance(server, Offloaded):  # The other model runner does not offload.
                variables["VLLM_USE_V2_MODEL_RUNNER"] = 0
            if part.role:
                words += ["--kv-transfer-config", KV_TRANSFER]
                words += ["--tenant", part.role] * bool(pool)
                port = SIDE_CHANNEL_PORT + SIDE_CHANNEL_PORTS * earlier
                variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = port
                if self._hosts[1:]:
                    variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = self._hosts[host].host
            words += [*server.flags(part.run.tokens), *self._limits(part)]
            self._add(host, words, **variables)
