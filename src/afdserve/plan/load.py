"""What the user's requests make of a server: its largest batch, its steps and its tokens."""

import bisect
import functools
import itertools
import math
import random
from collections.abc import Callable
from statistics import NormalDist, fmean
from typing import NamedTuple

from afdserve.plan.costs import Work, largest_of
from afdserve.plan.server import Server, Step

DECODE, PREFILL, BOTH = PHASES = "decode", "prefill", "both"
MAX_BATCH = 2048
CHUNK = 8192
"""The most prompt tokens in a step."""
CHUNK_LIMIT = "chunk"
"""What limits the batch of a server that only prefills."""
LEAST_CHUNK = 256
HEADROOM = 1.25
"""Over the prompt tokens that a step needs in the mean, where it also decodes."""
PREFILL_REQUESTS = 4
"""The least that a prefill engine's cache must hold, since some prompts are long."""
SAMPLED_CHUNKS, SAMPLED_PROMPTS = 4096, 256


@functools.cache
def _positions(prompt: float, spread: float, chunk: float) -> list[float]:
    """The mean position in each chunk of a queue of log-normal prompts."""
    sigma = math.sqrt(math.log1p(spread**2))
    lengths = [math.exp(sigma * z) for z in NormalDist().quantiles(SAMPLED_PROMPTS)]
    random.Random(0).shuffle(lengths)
    queue = itertools.cycle(x * prompt / fmean(lengths) for x in lengths)
    # Beyond these bounds the size of a chunk hardly changes the positions.
    chunk, positions, done, left = min(max(chunk, prompt / 16), 16 * prompt), [], 0.0, 0.0
    for _ in range(SAMPLED_CHUNKS):
        total, free = 0.0, chunk
        while free > 0:
            if left <= 0:
                done, left = 0.0, next(queue)
            taken = min(free, left)
            total += taken * (done + taken / 2)
            done, left, free = done + taken, left - taken, free - taken
        positions.append(total / chunk)
    return positions


@functools.cache
def furthest_position(
    prompt: float, spread: float, chunk: int, engines: int, stages: int = 1
) -> float:
    """The mean position in the chunk of whichever of `engines` is furthest into its prompts.

    The `stages` of a pipeline have consecutive chunks, and wait for the furthest of those.
    """
    queue = _positions(prompt, spread, chunk)
    positions = sorted(max(queue[at : at + stages]) for at in range(SAMPLED_CHUNKS))
    below = [(at / SAMPLED_CHUNKS) ** engines for at in range(SAMPLED_CHUNKS + 1)]
    return sum(x * (below[at + 1] - below[at]) for at, x in enumerate(positions))


class Run(NamedTuple):
    """A server under a load."""

    server: Server
    batch: int
    """The most requests on one engine."""
    tokens: int
    """The most in one step of an engine."""
    step: Step
    rate: float
    """Tokens a second: of the prompts in a prefill, and otherwise of the answers."""
    limit: str


class Load(NamedTuple):
    context: float
    tpot_s: float
    phase: str = DECODE
    output: float = 1024
    spread: float = 0.0
    """The standard deviation of the requests' lengths, over their mean."""
    max_batch: int = MAX_BATCH

    @property
    def prompt(self) -> float:
        return self.context - self.output / 2 if self.phase == BOTH else self.context

    def decoding(self, server: Server, batch: float) -> Work:
        """Of the engine that happens to have the longest requests."""
        longer = self.spread * largest_of(server.in_lockstep) / math.sqrt(batch)
        return Work(batch, self.context * (1 + longer))

    def mixed(self, server: Server, batch: int, chunk: int) -> Step:
        """The mean step of engines that take their prompts, `chunk` at a time, between answers."""
        own, together = batch * self.prompt / self.output / chunk, server.in_lockstep
        if own > 1:
            return Step(math.inf, PREFILL)
        work, anyone = self.decoding(server, batch), 1 - (1 - own) ** together
        sampled = 1 << math.ceil(math.log2(chunk))
        rivals = round(together * own / anyone)
        position = furthest_position(self.prompt, self.spread, sampled, rivals)
        slowest = Work(batch, work.context, chunk, position)
        plain, longer = server.step(work, batch), server.step(slowest, batch + chunk * own / anyone)
        seconds = (1 - anyone) * plain.seconds + anyone * longer.seconds
        return Step(seconds, (longer if 2 * anyone * longer[0] > seconds else plain).bottleneck)

    def chunk_beside(self, batch: int) -> int:
        """The smallest that keeps up, since every engine in lockstep waits for each chunk."""
        wanted = max(HEADROOM * batch * self.prompt / self.output, LEAST_CHUNK)
        return min(math.ceil(wanted), CHUNK - batch)

    def fill(
        self, server: Server, step: Callable[[int], Step], tokens: Callable[[int], int] = int
    ) -> Run | None:
        """The largest batch that memory and the limit on a token's time allow."""

        def obstacle(batch: int) -> str:
            if batch > self.max_batch:
                return "batch"
            if server.room(tokens(batch)) < batch:
                return "memory"
            seconds, bottleneck = step(batch)
            return "" if seconds <= self.tpot_s else "latency" if seconds < math.inf else bottleneck

        batches = range(server.halves, min(self.max_batch, server.room(1)) + 1)
        if not batches or obstacle(batches[0]):
            return None
        batch = batches[-1]
        if obstacle(batch):
            batch = batches[bisect.bisect(batches, False, key=lambda x: bool(obstacle(x))) - 1]
        found, limit = step(batch), obstacle(batch + 1)
        return Run(server, batch, tokens(batch), found, server.engines * batch / found[0], limit)

    def decode(self, server: Server) -> Run | None:
        return self.fill(server, lambda batch: server.step(self.decoding(server, batch), batch))

    def prefill(self, server: Server, chunk: int = CHUNK) -> Run | None:
        """With prompts always waiting."""
        wanted = max(math.ceil(2 * chunk / self.prompt), 2 * PREFILL_REQUESTS)
        if (room := server.room(chunk)) < min(PREFILL_REQUESTS, self.max_batch):
            return None
        rivals = server.in_lockstep, server.stages
        position = furthest_position(self.prompt, self.spread, chunk, *rivals)
        step = server.step(Work(0, 0, chunk, position), chunk)
        batch = min(wanted * server.stages, room, MAX_BATCH)
        return Run(server, batch, chunk, step, server.engines * chunk / step.seconds, CHUNK_LIMIT)

    def run(self, server: Server) -> Run | None:
        if self.phase != BOTH:
            return self.decode(server) if self.phase == DECODE else self.prefill(server)
        if server.dbo:  # A split step with prompt tokens has no graph, so Python sets its pace.
            return None
        return self.fill(
            server,
            lambda batch: self.mixed(server, batch, self.chunk_beside(batch)),
            lambda batch: batch + self.chunk_beside(batch),
        )
