"""Times decode steps of a real vLLM engine in this process: plain, or an attention rank alone."""

import functools
import itertools
import random
import statistics
import sys
import time
from typing import Any

from vllm import SamplingParams
from vllm.compilation.cuda_graph import CUDAGraphWrapper
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

from afdserve.attention.exchange import Exchange
from afdserve.backends import backend_of
from afdserve.errors import AfdError
from afdserve.vllm_plugin.compat import hook

SETTLING_STEPS = 4
DELAY = 0.8
"""Of a micro-batch's attention time."""
Timing = dict[str, float]


class Engine:
    def __init__(self, flags: list[str], steps: int) -> None:
        parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
        self._engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parsed))
        self.config, self._steps = self._engine.vllm_config, steps
        self.runner = self._engine.model_executor.driver_worker.worker.model_runner
        cache = self.config.cache_config
        self.kv_tokens = int(getattr(cache, "kv_cache_size_tokens", 0) or 0) or (
            cache.num_gpu_blocks * cache.block_size
        )
        self._backend = backend_of(self.runner.device)
        self._spans: list[tuple[Any, Any]] = []
        self._old_graphs: list[Any] = []
        forward = hook(self.runner, "_model_forward")

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = self._backend.mark_time()
            output = forward(*args, **kwargs)
            self._spans.append((start, self._backend.mark_time()))
            return output

        self.runner._model_forward = timed

    def recapture(self) -> None:
        """The old graphs are kept, or their memory pool would end with them."""
        if isinstance(self.runner.model, CUDAGraphWrapper):
            self._old_graphs += self.runner.model.concrete_cudagraph_entries.values()
            CUDAGraphWrapper.clear_all_graphs()
            self.runner.capture_model()

    @functools.cache  # noqa: B019
    def _prompt(self, request: int) -> list[int]:
        model = self.config.model_config
        return random.Random(request).choices(range(model.get_vocab_size()), k=model.max_model_len)

    def time(self, batch: int, context: int) -> Timing | None:
        """The median step and forward pass, or None if the requests do not fit in the cache."""
        room = self.config.model_config.max_model_len - context
        budget = self.config.scheduler_config.max_num_batched_tokens - batch
        tokens = min(room, self._steps + 3 * SETTLING_STEPS + batch * context // budget)
        if batch * (context + tokens + self.config.cache_config.block_size) > self.kv_tokens:
            return None
        params = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )  # fmt: skip
        for request in range(batch):
            prompt = {"prompt_token_ids": self._prompt(request)[:context]}
            self._engine.add_request(str(request), prompt, params)
        whole: list[tuple[float, tuple[Any, Any]]] = []
        while self._engine.has_unfinished_requests():
            if len(self._engine.step()) == batch:
                whole.append((time.perf_counter(), self._spans[-1]))
        self._spans.clear()
        steady = whole[SETTLING_STEPS:-SETTLING_STEPS]
        if len(steady) < 2:
            raise AfdError(f"{batch} requests never decoded together. Raise --max-model-len.")
        ends = [end for end, _ in steady]
        return {
            "step": statistics.median(b - a for a, b in itertools.pairwise(ends)),
            "forward": statistics.median(
                self._backend.seconds_between(*span) for _, span in steady
            ),
        }


def _attention_rank(engine: Engine, points: list[list[int]]) -> dict[str, list[Timing | None]]:
    exchange, parallel = engine.runner.afd_seam.exchange, engine.config.parallel_config

    def arrange(*, skips: bool, splits: bool) -> None:
        exchange.skips = skips
        parallel.dbo_decode_token_threshold = 2 if splits else sys.maxsize
        engine.recapture()

    timings: dict[str, list[Timing | None]] = {}
    for name in ("skipped", "exchange"):
        arrange(skips=name == "skipped", splits=False)
        timings[name] = [engine.time(*point) for point in points]
    if exchange.config.enable_dbo:
        arrange(skips=False, splits=True)
        timings["dbo"], timings["dbo_delayed"] = [], []
        for batch, context in points:
            exchange.delay_answers(0)
            before = exchange.counters.split_steps
            undelayed = engine.time(batch, context) if batch > 1 else None
            if undelayed is not None:
                assert exchange.counters.split_steps > before, "no step was split"
                exchange.delay_answers(
                    DELAY * undelayed["forward"] / 2 / len(exchange.identity.layers)
                )
            timings["dbo"].append(undelayed)
            timings["dbo_delayed"].append(undelayed and engine.time(batch, context))
    return timings


def measure(
    flags: list[str], points: list[list[int]], steps: int, exchange: type[Exchange] | None
) -> dict[str, Any]:
    """`points` are pairs of batch and context. An attention rank gets `exchange` for its own."""
    if exchange:
        from afdserve.vllm_plugin.attention import worker

        worker.Exchange = exchange  # type: ignore[misc]
    engine = Engine(flags, steps)
    timings = (
        _attention_rank(engine, points)
        if exchange
        else {"plain": [engine.time(*point) for point in points]}
    )
    return {"kv_tokens": engine.kv_tokens, "timings": timings}
