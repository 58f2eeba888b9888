"""Turns an ordinary vLLM configuration into an attention rank's, refusing what cannot work."""

import hashlib
import importlib
import os
import secrets
from typing import Any

from vllm.config import VllmConfig

from afdserve.backends.devices import bus_order, check_devices, find_accelerators
from afdserve.config import ALL_LAYERS, AfdConfig, parse_config
from afdserve.errors import ConfigError
from afdserve.exchange.control.messages import SERVER_ID
from afdserve.logs import log
from afdserve.placement import shard_experts
from afdserve.vllm_plugin.choices import refuse_choices, warn_of_choices
from afdserve.vllm_plugin.choices.combinations import refuse_beside_overlap
from afdserve.vllm_plugin.compat import data_parallel, front_end, is_tested, moved, sleep
from afdserve.vllm_plugin.devices import DeviceSupport, support_for

WORKER_MODULE = "afdserve.vllm_plugin.attention.worker"


def check_model(vllm_config: VllmConfig, shards: int) -> None:
    model = vllm_config.model_config
    if not model.is_moe:
        raise ConfigError(
            f"{model.model} is a dense model: it has no routed experts to split off. "
            "Serve it with plain vLLM."
        )
    shard_experts(0, shards, model.get_num_experts())


def settings_of(vllm_config: VllmConfig) -> AfdConfig:
    return parse_config(vllm_config.additional_config["afd"])


def _server_id(args: Any) -> str:
    """The same on all hosts of one API server, whose metrics then cover all its ranks."""
    balanced_outside = (
        args.data_parallel_external_lb
        or args.data_parallel_hybrid_lb
        or args.data_parallel_rank is not None
    )
    if args.nnodes == 1 or balanced_outside:
        return secrets.token_hex(8)
    return hashlib.sha256(f"{args.master_addr}:{args.master_port}".encode()).hexdigest()[:16]


def adjust_arguments(args: Any, config: AfdConfig) -> None:
    """Before vLLM validates. Safe to repeat, as each API server process does."""
    if config.role != "attention":
        raise ConfigError('The role "ffn" runs no engine. Start it with `vllm serve` or `afd ffn`.')
    refuse_choices(vars(args))
    warn_of_choices(vars(args))
    os.environ.update(bus_order())
    check_devices(config.attention_devices, find_accelerators())
    for note in config.notes:
        log.warning(note)

    settings = dict(args.additional_config["afd"])
    if args.enable_dbo:
        settings["enable_dbo"], args.enable_dbo = True, False
    args.additional_config = {**args.additional_config, "afd": settings}
    support_for().adjust_arguments(args, config)
    support_for().check_offloading(args)
    if config.resident_layers != ALL_LAYERS:  # Which runs on whichever runner plain vLLM would.
        moved.choose_runner(args, splits_steps=bool(settings.get("enable_dbo")))
    # The FFN ranks are the expert parallelism; here it would only switch on sequence parallelism.
    args.enable_expert_parallel = False
    if args.distributed_executor_backend is None and args.tensor_parallel_size == 1:
        args.distributed_executor_backend = "uni" if args.data_parallel_backend == "mp" else None

    os.environ.setdefault(SERVER_ID, _server_id(args))
    front_end.install(config)
    sleep.install()
    patience = max(config.recovery_timeout_s, config.afd_process_group_timeout_s) + 300
    for name in ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"):
        os.environ.setdefault(name, str(int(patience) + 300))


def adjust_config(vllm_config: VllmConfig) -> None:
    """After vLLM validated."""
    config, parallel = settings_of(vllm_config), vllm_config.parallel_config
    check_model(vllm_config, config.num_ffn_ranks or 1)
    ranks = parallel.data_parallel_size * parallel.tensor_parallel_size
    if (config.num_attention_ranks or ranks) < ranks:
        raise ConfigError(
            f"num_attention_ranks is {config.num_attention_ranks}, but this server has {ranks} "
            "(data-parallel size times tensor-parallel size). Correct it, or leave it out."
        )
    if switch := moved.sequence_parallelism(vllm_config):
        raise ConfigError(f"Sequence parallelism does not work with AFD. Turn {switch} off.")
    if config.enable_dbo:
        _check_micro_batches(vllm_config, support_for())
    support_for().adjust_config(vllm_config, config)
    if not parallel.worker_cls.startswith(WORKER_MODULE):
        if not is_tested():  # What it lacks is then named here, not in a worker's traceback.
            for module in (WORKER_MODULE, parallel.worker_cls.rpartition(".")[0]):
                importlib.import_module(module)
            moved.runner_additions()
        parallel.worker_cls = f"{WORKER_MODULE}.{parallel.worker_cls.replace('.', ':')}"
    if parallel.data_parallel_size > 1:
        data_parallel.make_independent(vllm_config)


def _check_micro_batches(vllm_config: VllmConfig, device: DeviceSupport) -> None:
    model = vllm_config.model_config
    if moved.takes_media(model):
        raise ConfigError("--enable-dbo splits text only. Add --language-model-only, or drop it.")
    given = vars(vllm_config) | {
        "enable_lora": vllm_config.lora_config is not None,
        "enable_return_routed_experts": moved.returns_routed_experts(vllm_config),
        "kv_sharing_fast_prefill": vllm_config.cache_config.kv_sharing_fast_prefill,
        "offload_group_size": vllm_config.offload_config.prefetch.offload_group_size,
        "runner": model.runner_type,
    }
    refuse_beside_overlap(given, traits := moved.traits(model), device.backend)
    device.check_micro_batches(vllm_config)
    if traits.is_sparse:
        log.warning(
            "--enable-dbo has never run on a GPU with sparse attention. Compare the answers with "
            "and without it."
        )
