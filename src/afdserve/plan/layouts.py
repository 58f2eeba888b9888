"""A way to use the GPUs: its servers, and the row that the plan shows for it."""

import shlex
from typing import NamedTuple

from afdserve.config import GIB
from afdserve.plan.load import Run
from afdserve.plan.offload import InHostMemory, Resident
from afdserve.plan.split import Split


class Layout(NamedTuple):
    """Part of the JSON format."""

    name: str
    flags: str
    """The parallelism of one server, on one host or several."""
    attention: int
    ffn: int
    """GPUs in all. 0 for plain vLLM, and for experts in host memory."""
    dbo: bool
    batch: int
    """Requests on one engine."""
    tpot_ms: float
    tokens_per_gpu_s: float
    attention_gib: float
    """Weights, lanes and cache of one rank; for plain vLLM its experts too."""
    ffn_gib: float
    bottleneck: str
    batch_limit: str
    servers: int = 1
    """How many are started with `flags`."""
    prefill_gpus: int = 0
    """Of `attention`, those of servers that only prefill."""
    host_gib: float = 0
    cost_per_million: float | None = None
    """Tokens, in the currency of the prices."""


class Part(NamedTuple):
    run: Run
    servers: int = 1
    role: str = ""
    """`prefill` or `decode`, where separate servers do those."""

    @property
    def gpus(self) -> int:
        return self.servers * self.run.server.gpus


class Plan(NamedTuple):
    name: str
    parts: tuple[Part, ...]
    """The first gives the answers. With AFD they share a pool."""
    rate: float
    """Of one copy."""
    copies: int = 1

    @property
    def ffn(self) -> int:
        server = self.parts[0].run.server
        return self.copies * server.pool.ranks if isinstance(server, Split) else 0

    @property
    def attention(self) -> int:
        return self.copies * sum(part.gpus for part in self.parts)

    @property
    def is_afd(self) -> bool:
        return isinstance(self.parts[0].run.server, Split | Resident)

    def layout(self, gpus: int, cost_an_hour: float | None) -> Layout:
        (run, servers, _), rate = self.parts[0], self.copies * self.rate
        server = run.server
        cache = run.batch * server.request_bytes
        return Layout(
            name=f"{self.copies} x {self.name}" if self.copies > 1 else self.name,
            flags=shlex.join(server.whole() + server.flags(run.tokens)),
            attention=self.attention,
            ffn=self.ffn,
            dbo=server.dbo,
            batch=run.batch,
            tpot_ms=1e3 * run.step.seconds,
            tokens_per_gpu_s=rate / gpus,
            attention_gib=(server.held_bytes(run.tokens) + cache) / GIB,
            ffn_gib=server.ffn_bytes(run.tokens) / GIB if isinstance(server, Split) else 0,
            bottleneck=run.step.bottleneck,
            batch_limit=run.limit,
            servers=self.copies * servers,
            prefill_gpus=self.copies * sum(part.gpus for part in self.parts[1:]),
            host_gib=server.host_bytes / GIB if isinstance(server, InHostMemory) else 0,
            cost_per_million=cost_an_hour and 1e6 * cost_an_hour / 3600 / rate,
        )
