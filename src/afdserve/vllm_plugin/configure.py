"""Turns an ordinary vLLM configuration into an attention rank's, refusing what cannot work."""

import importlib
import os
import secrets
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from afdserve.backends.devices import check_devices, cpu_tuning, find_accelerators
from afdserve.config import CPU, AfdConfig, parse_config
from afdserve.errors import ConfigError
from afdserve.logs import log
from afdserve.monitor.status import SERVER_ID
from afdserve.placement import shard_experts
from afdserve.vllm_plugin.compat import data_parallel, front_end, is_tested, moved, sleep

WORKER_MODULE = "afdserve.vllm_plugin.attention.worker"
MOE_OP = "vllm::afd_moe"

UNSUPPORTED_FLAGS = {
    "enable_eplb": "FFN ranks hold fixed shards. For load, use --ffn-replicas instead",
    "enable_elastic_ep": "FFN ranks already join and leave without it",
    "enable_sleep_mode": "FFN ranks would keep their weights",
    "weight_transfer_config": "FFN ranks would keep the old weights",
}
UNSUPPORTED_SIZES = (
    "pipeline_parallel_size",
    "prefill_context_parallel_size",
    "decode_context_parallel_size",
    "ubatch_size",
)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_unsupported(args: Any) -> None:
    """Check `EngineArgs`, for either role."""
    for name, reason in UNSUPPORTED_FLAGS.items():
        if getattr(args, name, None):
            raise ConfigError(f"{_flag(name)} cannot work with AFD: {reason}. Drop the flag.")
    for name in UNSUPPORTED_SIZES:
        if getattr(args, name, 1) > 1:
            raise ConfigError(
                f"{_flag(name)} above 1 does not work with AFD. Use data or tensor parallelism, "
                "and --enable-dbo for micro-batches."
            )
    if args.enable_lora:
        raise ConfigError(
            "--enable-lora cannot work with AFD: adapters on experts would not reach the FFN "
            "ranks. Merge the adapter into the checkpoint."
        )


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


def adjust_arguments(args: Any, config: AfdConfig) -> None:
    """Before vLLM validates. Safe to repeat, as each API server process does."""
    if config.role != "attention":
        raise ConfigError('The role "ffn" runs no engine. Start it with `vllm serve` or `afd ffn`.')
    refuse_unsupported(args)
    check_devices(config.attention_devices, find_accelerators())
    if CPU in config.attention_devices and not current_platform.is_cpu():
        raise ConfigError("For attention on the CPU of this host, set AFD_FORCE_CPU=1.")
    for note in config.notes:
        log.warning(note)

    settings = dict(args.additional_config["afd"])
    if args.enable_dbo:
        settings["enable_dbo"], args.enable_dbo = True, False
    if current_platform.device_type == "npu" and config.connector != "collective":
        if config.connector != "auto":
            raise ConfigError(f"Ascend has no {config.connector} connector. Use collective.")
        settings.pop("afd_connector", None)
        settings["connector"] = "collective"
    args.additional_config = {**args.additional_config, "afd": settings}
    if current_platform.device_type == "npu":
        from afdserve.vllm_plugin.devices import npu as ascend

        ascend.adjust_arguments(args, config)
    moved.choose_runner(args, splits_steps=bool(settings.get("enable_dbo")))
    # The FFN ranks are the expert parallelism; here it would only switch on sequence parallelism.
    args.enable_expert_parallel = False
    if args.distributed_executor_backend is None and args.tensor_parallel_size == 1:
        args.distributed_executor_backend = "uni" if args.data_parallel_backend == "mp" else None

    os.environ.setdefault(SERVER_ID, secrets.token_hex(8))
    front_end.install(config)
    sleep.install()
    patience = max(config.recovery_timeout_s, config.afd_process_group_timeout_s) + 300
    for name in ("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"):
        os.environ.setdefault(name, str(int(patience) + 300))
    if current_platform.is_cpu():
        os.environ.update(cpu_tuning())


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
        _check_micro_batches(vllm_config)
    if config.connector == "collective" and not current_platform.is_cpu():
        _keep_exchange_out_of_graphs(vllm_config)
    if config.attention_devices and not current_platform.is_cpu():
        _assign_devices(vllm_config, config)
    if current_platform.device_type == "npu":
        from afdserve.vllm_plugin.devices import npu as ascend

        ascend.check_config(vllm_config)
    if not parallel.worker_cls.startswith(WORKER_MODULE):
        if not is_tested():  # What it lacks is then named here, not in a worker's traceback.
            for module in (WORKER_MODULE, parallel.worker_cls.rpartition(".")[0]):
                importlib.import_module(module)
            moved.runner_additions()
        parallel.worker_cls = f"{WORKER_MODULE}.{parallel.worker_cls.replace('.', ':')}"
    if parallel.data_parallel_size > 1:
        data_parallel.report_dense(vllm_config.model_config)


def _check_micro_batches(vllm_config: VllmConfig) -> None:
    model = vllm_config.model_config
    if moved.takes_media(model):
        raise ConfigError("--enable-dbo splits text only. Add --language-model-only, or drop it.")
    obstacles = {
        "pooling or encoder-decoder models": model.runner_type != "generate"
        or model.is_encoder_decoder,
        "sparse attention": hasattr(model.hf_text_config, "index_topk"),
        "speculative decoding on a hybrid model": model.is_hybrid
        and vllm_config.speculative_config is not None,
        "--kv-sharing-fast-prefill": vllm_config.cache_config.kv_sharing_fast_prefill,
        "--enable-return-routed-experts": moved.returns_routed_experts(vllm_config),
        "a KV connector": vllm_config.kv_transfer_config is not None,
        "Ascend": current_platform.device_type == "npu",
        "this vLLM's GPU model runner, whose graphs it cannot split (vLLM 0.26.0 has one that it "
        "can)": not moved.HAS_RUNNER_V1 and not current_platform.is_cpu(),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(f"--enable-dbo does not work with {obstacle}. Drop the flag.")


def _keep_exchange_out_of_graphs(vllm_config: VllmConfig) -> None:
    compilation = vllm_config.compilation_config
    can_split = compilation.mode == CompilationMode.VLLM_COMPILE and compilation.splitting_ops
    if can_split and MOE_OP not in compilation.splitting_ops:
        compilation.splitting_ops.append(MOE_OP)
    asked = compilation.cudagraph_mode
    if asked != CUDAGraphMode.NONE:
        given = CUDAGraphMode.PIECEWISE if can_split else CUDAGraphMode.NONE
        compilation.cudagraph_mode = given
        if given != asked:
            log.info(
                "The collective connector stays outside graphs, so cudagraph_mode %s becomes %s.",
                asked.name,
                given.name,
            )


def _assign_devices(vllm_config: VllmConfig, config: AfdConfig) -> None:
    """Unlike --device-ids, this lets ranks share a device."""
    parallel = vllm_config.parallel_config
    needed = parallel.data_parallel_size_local * parallel.tensor_parallel_size
    if len(config.attention_devices) < needed:
        raise ConfigError(
            f"attention_devices lists {len(config.attention_devices)} devices for {needed} ranks. "
            "Repeat an index to share a device."
        )
    parallel.assigned_physical_gpu_ids = [
        current_platform.device_id_to_physical_device_id(int(device))
        for device in config.attention_devices
    ]
