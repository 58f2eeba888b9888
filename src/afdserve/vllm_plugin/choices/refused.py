"""The choices of vLLM that AFD refuses or warns of, each with its reason."""

_FRONT_END = "/afd/ready and the exchange's metrics are only in vLLM's Python HTTP server"
_PARALLEL = "it is not implemented. Use data or tensor parallelism"
_FUSED = "its kernel computes the experts itself. Drop it"
_PREPARED = "an FFN rank cannot take its experts from it. Use the plain checkpoint"

SEQUENCE_PARALLELISM = (
    "compilation_config.pass_config.enable_sp",
    "compilation_config.pass_config.fuse_gemm_comms",
    "enable_hc_sp",
)

SWITCHES = {
    "enable_eplb": "FFN ranks hold fixed shards. For load, use --ffn-replicas",
    "enable_elastic_ep": "FFN ranks already join and leave without it. Drop it",
    "enable_sleep_mode": "FFN ranks would keep their weights. Drop it",
    "checkpoint_prepare_on_startup": "links to FFN ranks would not survive a restore. Drop it",
    "weight_transfer_config": "FFN ranks would keep the old weights. Drop it",
    "model_share_config": "a peer would get the model without its experts. Drop it",
    "enable_prefill_hold": "it needs engines that step together. Drop it",
    **dict.fromkeys(SEQUENCE_PARALLELISM, "sequence parallelism is not implemented. Turn it off"),
    "monokernel": _FUSED,
    "mm_encoder_only": "an encoder alone has no experts. Serve it with plain vLLM",
}
"""Refused when they are on."""

SIZES = {
    "pipeline_parallel_size": _PARALLEL,
    "prefill_context_parallel_size": _PARALLEL,
    "decode_context_parallel_size": _PARALLEL,
    "ubatch_size": "a step has at most two halves. Use --enable-dbo",
}
"""Refused above 1."""

VALUES = {
    "load_format": {
        "ipc_cache": _PREPARED,
        "model_share": _PREPARED,
        "modelexpress": _PREPARED,
        "runai_streamer_sharded": _PREPARED,
        "sharded_state": _PREPARED,
        "tensorizer": _PREPARED,
    },
    "runner": {"draft": "a draft model does not serve by itself. Use --speculative-config"},
    "model_impl": {"terratorch": "such models have no routed experts. Serve it with plain vLLM"},
    "decode_backend": {"latency_specialized": _FUSED},
}

ONLINE_QUANTISATIONS = (
    "bitsandbytes", "experts_int8", "fp8", "fp8_per_block", "fp8_per_channel", "fp8_per_tensor",
    "int8_per_channel_weight_only", "lut_b_moe", "mxfp8", "nvfp4_per_token",
)  # fmt: skip
"""Given a checkpoint that is not quantised, these would quantise its experts as they load."""

PACKAGES = {
    ("load_format", "bitsandbytes"): "bitsandbytes",
    ("quantization", "bitsandbytes"): "bitsandbytes",
    ("load_format", "runai_streamer"): "runai_model_streamer",
    ("safetensors_load_strategy", "torchao"): "torchao",
}
"""Refused unless this package is installed, which vLLM would notice only in a worker."""

ENGINE_PACKAGES = {
    ("load_format", "fastsafetensors"): "fastsafetensors",
    ("load_format", "instanttensor"): "instanttensor",
    ("prefix_caching_hash_algo", "xxhash"): "xxhash",
    ("prefix_caching_hash_algo", "xxhash_cbor"): "xxhash",
    ("distributed_executor_backend", "ray"): "ray",
    ("data_parallel_backend", "ray"): "ray",
}
"""Likewise, but an FFN rank does without them."""

WARNINGS = {
    "grpc": _FRONT_END,
    "grpc_port": _FRONT_END,
    "VLLM_USE_RUST_FRONTEND": _FRONT_END,
    "VLLM_BATCH_INVARIANT": "the experts' last bits may still depend on the batch",
    "enable_fault_tolerance": "it is meant for engines that step together, and these do not",
    "load_format=npcache": "the two sides compare the checkpoint, and not its cached copy",
}
"""Passed on with a warning."""
