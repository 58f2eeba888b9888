"""The choices of vLLM that AFD refuses, each with its reason and what to do instead."""

_LOCKSTEP = "it serves engines that step together, and attention ranks do not. Drop it"
_PARALLEL = "it is not implemented. Use data or tensor parallelism"
_OFFLOAD = "the experts are not in this model. Use --ffn-devices cpu and --resident-experts"
_FUSED = "its kernel computes the experts itself. Drop it"
_FRONT_END = "readiness, metrics and errors need vLLM's Python HTTP server. Drop it"
_PREPARED = "an FFN rank cannot take its experts from it. Use the plain checkpoint"

SWITCHES = {
    "enable_eplb": "FFN ranks hold fixed shards. For load, use --ffn-replicas",
    "enable_elastic_ep": "FFN ranks already join and leave without it. Drop it",
    "enable_sleep_mode": "FFN ranks would keep their weights. Drop it",
    "checkpoint_prepare_on_startup": "links to FFN ranks would not survive a restore. Drop it",
    "weight_transfer_config": "FFN ranks would keep the old weights. Drop it",
    "model_share_config": "a peer would get the model without its experts. Drop it",
    "enable_fault_tolerance": _LOCKSTEP,
    "enable_prefill_hold": _LOCKSTEP,
    "enable_hc_sp": _PARALLEL,
    "cpu_offload_gb": _OFFLOAD,
    "offload_group_size": _OFFLOAD,
    "monokernel": _FUSED,
    "mm_encoder_only": "an encoder alone has no experts. Serve it with plain vLLM",
    "grpc": _FRONT_END,
    "grpc_port": _FRONT_END,
    "VLLM_USE_RUST_FRONTEND": _FRONT_END,
    "VLLM_KIMI_K3_HYBRID_EP_MOE": _FUSED,
    "VLLM_BATCH_INVARIANT": "an FFN rank's kernels depend on the size of its batch. Unset it",
}
"""Refused when they are on."""

SIZES = {
    "pipeline_parallel_size": _PARALLEL,
    "prefill_context_parallel_size": _PARALLEL,
    "decode_context_parallel_size": _PARALLEL,
    "ubatch_size": "a step has at most two halves. Use --enable-dbo",
    "VLLM_DP_SIZE": "it makes engines step together. Use --data-parallel-size",
}
"""Refused above 1."""

VALUES = {
    "load_format": {
        "bitsandbytes": _PREPARED,
        "ipc_cache": _PREPARED,
        "model_share": _PREPARED,
        "modelexpress": _PREPARED,
        "runai_streamer_sharded": _PREPARED,
        "sharded_state": _PREPARED,
        "tensorizer": _PREPARED,
        "npcache": "it reads a copy that the two sides cannot compare. Drop it",
    },
    "runner": {"draft": "a draft model does not serve by itself. Use --speculative-config"},
    "model_impl": {"terratorch": "such models have no routed experts. Serve it with plain vLLM"},
    "dbo_schedule": {"all-reduce-overlap": "its halves overlap only the exchange. Drop it"},
    "decode_backend": {"latency_specialized": _FUSED},
}

PACKAGES = {
    ("load_format", "runai_streamer"): "runai_model_streamer",
    ("load_format", "fastsafetensors"): "fastsafetensors",
    ("load_format", "instanttensor"): "instanttensor",
    ("safetensors_load_strategy", "torchao"): "torchao",
    ("prefix_caching_hash_algo", "xxhash"): "xxhash",
    ("prefix_caching_hash_algo", "xxhash_cbor"): "xxhash",
    ("distributed_executor_backend", "ray"): "ray",
    ("data_parallel_backend", "ray"): "ray",
}
"""Refused unless this package is installed, which vLLM would notice only in a worker."""
