"""Brings up as much of vLLM as an FFN rank needs, and makes the rank's executor."""

import contextlib
import gc
import mmap
import os
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.workspace import init_workspace_manager, lock_workspace

from afdserve.backends import backend_of
from afdserve.backends.cpu import host
from afdserve.backends.devices import KEEP_DTYPE, forced_cpu
from afdserve.backends.limits import host_memory_limit
from afdserve.errors import ConfigError
from afdserve.experts import numa
from afdserve.experts.bank import ExpertBank
from afdserve.experts.cpu import CpuExperts
from afdserve.ffn.executor import MAX_BATCH_TOKENS, Executor
from afdserve.ffn.rank import FfnRank
from afdserve.ffn.warm_up import ready_executor
from afdserve.logs import log
from afdserve.vllm_plugin.choices import for_ffn_rank, refuse_choices
from afdserve.vllm_plugin.compat import moved, validating
from afdserve.vllm_plugin.configure import check_model
from afdserve.vllm_plugin.devices import support_for
from afdserve.vllm_plugin.ffn.banks import bank_of, load_host_copy
from afdserve.vllm_plugin.ffn.loading import ShardLoader
from afdserve.vllm_plugin.model_info import served_draft

ATTENTION_ARGUMENTS = ("kv_cache_dtype", "attention_backend", "attention_config")
"""An FFN rank on a GPU builds the attention layers too, and sparse ones may need these. Other
models do not get them, since they were chosen for the attention ranks' cards."""


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `afd serve --help` and `vllm serve --help`.")


def _hide_sparse_attention(config: object) -> None:
    """A CPU cannot build it. vLLM then builds dense attention, and skips the indexer's weights."""

    def absent(_: object) -> NoReturn:
        raise AttributeError("index_topk")

    # The key may be a field of the class, whose default outlasts deleting it and which == reads.
    kind: Any = type(type(config).__name__, (type(config),), {})
    kind.index_topk, kind.__eq__ = property(absent), object.__eq__
    config.__class__ = kind


def ffn_config(arguments: list[str], shards: int) -> VllmConfig:
    """`arguments` are those of `vllm serve`, so both roles can be given the same."""
    parsed = moved.serve_parser(_Parser(prog="afd ffn")).parse_args(arguments)
    parsed.model = parsed.model_tag or parsed.model
    given = AsyncEngineArgs.from_cli_args(parsed)
    refuse_choices(vars(parsed), runs_engine=False)
    fields = for_ffn_rank(vars(given))
    fields |= {"enforce_eager": True, "max_num_batched_tokens": MAX_BATCH_TOKENS}
    with validating(given.model):
        vllm_config = AsyncEngineArgs(**fields).create_engine_config()
        is_sparse = moved.has_sparse_attention(vllm_config.model_config)
        if is_sparse and support_for().has_vllm_experts:
            fields |= {name: getattr(given, name) for name in ATTENTION_ARGUMENTS}
            vllm_config = AsyncEngineArgs(**fields).create_engine_config()
        check_model(vllm_config, shards)
        # Added after validation, since this rank's platform need not be able to speculate.
        for key in ("draft_tensor_parallel_size", "draft-tensor-parallel-size"):
            (given.speculative_config or {}).pop(key, None)
        vllm_config.speculative_config = given.create_speculative_config(
            vllm_config.model_config, vllm_config.parallel_config
        )
    if is_sparse and not support_for().has_vllm_experts:
        for model in filter(None, (vllm_config.model_config, served_draft(vllm_config))):
            _hide_sparse_attention(model.hf_text_config)
    return vllm_config


def _load_banks(loader: ShardLoader, rank: FfnRank, device: torch.device) -> list[ExpertBank]:
    sharing, held, started = rank.sharing, loader.layers[0].held, time.monotonic()
    # Only a copy of all the experts is of use, and shared memory seldom gets huge pages.
    room = rank.config.resident_experts
    wanted = room.is_given or (room.is_auto and forced_cpu() == KEEP_DTYPE)
    on_host = backend_of(device) is host()
    lends = wanted and rank.shards == 1 and on_host
    if lends:
        sharing.await_offer()
    if copy := sharing.take_over(loader.identity if lends else None):
        log.info("Took over the experts that an attention rank kept in host memory")
    else:
        size = loader.measure()
        if on_host and (lacking := size - host_memory_limit()) > 0:
            raise ConfigError(
                f"The experts of shard {rank.shard} take {size / 2**30:.1f} GiB, which is "
                f"{lacking / 2**30:.1f} more than this host or container has. Give it more memory, "
                "or put further shards on other devices."
            )
        if lends or (on_host and len(numa.nodes()) > 1):  # Only a host copy is spread over them.
            copy = load_host_copy(loader, size)
            sharing.copy = copy if lends else None
        else:
            loader.load()
        log.info(
            "Loaded experts %d to %d of %d layers on %s in %.1f s",
            held.start, held.stop - 1, len(loader.layers), device, time.monotonic() - started,
        )  # fmt: skip
    if copy is None:
        return list(map(bank_of, loader.layers))
    copy.region.data[:: mmap.PAGESIZE].max()  # Or the first requests would map its pages.
    return list(map(CpuExperts, copy.layers()))


@contextlib.contextmanager
def ffn_executor(
    vllm_config: VllmConfig, rank: FfnRank, device: torch.device
) -> Iterator[Executor]:
    """It tells `rank` its identity before any weight is read."""
    with set_current_vllm_config(vllm_config), torch.no_grad():
        # Model code asks for its parallel groups even when each holds one rank.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        init_distributed_environment(1, 0, local_rank=device.index or 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1, backend="gloo")
        init_workspace_manager(device)
        support_for().prepare_ffn_rank(vllm_config)
        try:
            resident = rank.config.resident_layers or 0
            loader = ShardLoader(vllm_config, rank.shard, rank.shards, device, resident)
            rank.identify(loader.identity)
            banks = _load_banks(loader, rank, device)
            held = loader.layers[0].held
            executor = ready_executor(banks, held, loader.identity, device, lock_workspace)
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"Shard {rank.shard} of {rank.shards} does not fit on {device}. Use more FFN "
                "ranks, or --ffn-devices cpu."
            ) from None
        gc.collect()
        gc.freeze()
        yield executor
