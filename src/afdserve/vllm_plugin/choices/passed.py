"""The choices of vLLM that AFD passes on. `name=value` is one value of a flag whose values differ.

A flag's value `auto` stands for one of its others, and has no class.
"""

DECIDE_EXPERTS = """
    allow_deprecated_quantization code_revision config_format convert download_dir dtype
    gdn_prefill_backend hf_config_path hf_overrides hf_token ignore_patterns language_model_only
    limit_mm_per_prompt load_format max_model_len model model_class_overrides model_impl
    model_loader_extra_config moe_backend quantization quantization_config revision runner
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
    shuffle_safetensors_files trust_remote_code use_tqdm_on_load
"""
"""They decide what the experts are or how they are read, so they reach FFN ranks too."""
STRAIGHT_TO_GPU = ("fastsafetensors", "instanttensor")
"""Load formats that put whole files on a GPU. An FFN rank reads its part of them as usual."""
DTYPES = ("auto", "bfloat16", "float", "float16", "float32", "half")

WORKS = {
    "integration/test_flags.py": """
        all2all_backend async_scheduling code_revision config_format convert=classify convert=embed
        convert=none data_parallel_backend=mp distributed_executor_backend=mp
        distributed_executor_backend=uni download_dir dtype enable_ep_weight_filter
        enable_expert_parallel enable_prefix_caching enable_return_routed_experts
        expert_placement_strategy hf_config_path hf_overrides ignore_patterns kernel_config
        load_format=dummy load_format=hf load_format=mistral load_format=pt
        load_format=runai_streamer load_format=safetensors max_parallel_loading_workers
        model_class_overrides model_impl=vllm model_loader_extra_config pooler_config
        pt_load_map_location release_weight_page_cache revision runner=generate runner=pooling
        safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
        shuffle_safetensors_files trust_remote_code use_tqdm_on_load worker_cls worker_extension_cls
        VLLM_USE_V2_MODEL_RUNNER VLLM_WORKER_MULTIPROC_METHOD
    """,
    "integration/test_flags_hosts.py": """
        data_parallel_address data_parallel_external_lb data_parallel_hybrid_lb
        data_parallel_multi_port_external_lb data_parallel_rank data_parallel_rpc_port
        data_parallel_size_local data_parallel_start_rank data_parallel_supervisor_port headless
        master_addr master_port nnodes node_rank
    """,
    "integration/test_parity.py": """
        additional_config api_server_count data_parallel_size dbo_decode_token_threshold
        dbo_prefill_token_threshold enable_dbo language_model_only max_model_len
        max_num_batched_tokens model model_impl=transformers model_tag tensor_parallel_size
    """,
    "integration/test_lora.py": """
        enable_lora fully_sharded_loras lora_dtype lora_modules lora_target_modules max_cpu_loras
        max_lora_rank max_loras
    """,
    "integration/test_speculation.py": "speculative_config",
    "integration/test_gpu_features.py": "kv_transfer_config moe_backend quantization",
    "integration/test_gpu_graphs.py": "compilation_config enforce_eager",
    "sweep/case.py": "VLLM_ENABLE_V1_MULTIPROCESSING",
}
"""They touch weights, processes or the runner. The key is the file in `tests/` that tries them."""

UNTRIED = """
    allow_deprecated_quantization data_parallel_backend=ray device_ids diffusion_config
    distributed_executor_backend=external_launcher distributed_executor_backend=ray
    enable_cumem_allocator engram_config hf_token load_format=fastsafetensors
    load_format=bitsandbytes load_format=instanttensor numa_bind numa_bind_cpus numa_bind_nodes
    quantization_config
    default_mm_loras enable_lora_embedding_modules enable_mixed_moe_lora_format
    enable_moe_shared_loras enable_tower_connector_lora lora_split_k_reduction max_expert_lora_rank
    max_lora_cls_labels specialize_active_lora
    spec_method spec_model spec_tokens cpu_offload_gb offload_group_size VLLM_DP_SIZE
    VLLM_KIMI_K3_HYBRID_EP_MOE VLLM_B12X_MOE_FP4_FORCE_A16
    VLLM_COHERE2_ATTN_MOE_DUAL_STREAM_TOKEN_THRESHOLD VLLM_DISABLED_KERNELS
    VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS
    VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP VLLM_HUMMING_INPUT_QUANT_CONFIG
    VLLM_HUMMING_MOE_GEMM_TYPE VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_HUMMING_USE_F16_ACCUM
    VLLM_MARLIN_INPUT_DTYPE VLLM_MARLIN_USE_ATOMIC_ADD VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE
    VLLM_MOE_LOCALIZE_BACKFILL VLLM_MOE_USE_DEEP_GEMM VLLM_TEST_FORCE_FP8_MARLIN
    VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_USE_DEEP_GEMM VLLM_USE_DEEP_GEMM_E8M0
    VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_HW_AGNOSTIC
    VLLM_USE_LOCALITY_DOMAINS
"""
"""They touch those too, but no test has tried them. Most need a GPU, a cluster or an account."""

NO_CONCERN = {
    "The front end and its logs": """
        aggregate_engine_logging allow_credentials allowed_headers allowed_methods allowed_origins
        anthropic_disabled_thinking_effort api_key chat_template chat_template_content_format
        cohere_format cohere_is_reasoning_model collect_detailed_traces config cudagraph_metrics
        custom_histogram_buckets default_chat_template_kwargs disable_access_log_for_endpoints
        disable_fastapi_docs disable_log_stats disable_uvicorn_access_log
        dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s enable_auto_tool_choice enable_flash_late_interaction
        enable_force_include_usage enable_layerwise_nvtx_tracing enable_log_deltas
        enable_log_outputs enable_log_requests enable_logging_iteration_details enable_mfu_metrics
        enable_offline_docs enable_per_request_metrics enable_prompt_token_ids
        enable_prompt_tokens_details enable_request_id_headers enable_scale_out
        enable_server_load_tracking enable_ssl_refresh enable_tokenizer_info_endpoint
        endpoint_plugin_stop_timeout exclude_tools_when_tool_choice_none fail_on_environ_validation
        fingerprint_mode fingerprint_value h11_max_header_count h11_max_incomplete_event_size
        headless_client_handshake_address help host jit_monitor_mode jit_monitor_verbose
        kv_cache_metrics kv_cache_metrics_sample log_config_file log_error_stack log_level
        logging_config max_log_len max_tokenize_tokens middleware mm_tensor_refs_config
        otlp_traces_endpoint per_request_spec_decode_metrics port reasoning_effort_map
        reasoning_parser reasoning_parser_plugin response_role return_tokens_as_token_ids root_path
        show_hidden_metrics_for_version shutdown_timeout sse_keep_alive_interval ssl_ca_certs
        ssl_cert_reqs ssl_certfile ssl_ciphers ssl_keyfile tokens_only tool_call_parser
        tool_parser_plugin tool_server tool_strict_level trust_request_chat_template
        trust_request_mm_kwargs uds uvicorn_log_level
    """,
    "Tokens, sampling and media": """
        allowed_local_media_path allowed_media_domains disable_cascade_attn disable_sliding_window
        enable_mm_embeds enable_prompt_embeds enable_trace_replay generation_config
        interleave_mm_strings io_processor_plugin limit_mm_per_prompt logits_processors
        logprobs_mode masked_token_ids max_logprobs media_io_kwargs mm_device_do_normalize
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
        mm_encoder_fp8_scale_save_path mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_processor_kwargs
        mm_shm_cache_buffer_name mm_shm_cache_max_object_size_mb mm_tensor_ipc
        override_attention_dtype override_generation_config renderer_num_workers
        return_sampling_mask seed served_model_name skip_mm_profiling skip_tokenizer_init tokenizer
        tokenizer_mode tokenizer_revision use_fp64_gumbel video_pruning_method video_pruning_rate
    """,
    "The scheduler, the cache and attention's kernels": """
        async_scheduling_depth attention_backend attention_config aux_output_config block_size
        cache_aware_admission_threshold cache_aware_admission_window calculate_kv_scales
        cudagraph_capture_sizes disable_chunked_mm_input disable_hybrid_kv_cache_manager
        ec_events_config ec_manager_config ec_transfer_config enable_bf16x3_router_gemm
        enable_chunked_prefill enable_extensible_kv_cache enable_flashinfer_autotune
        enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
        encoder_cache_size gdn_prefill_backend gpu_memory_utilization ir_op_priority
        kda_decode_backend kda_prefill_backend kv_cache_dtype kv_cache_dtype_skip_layers
        kv_cache_memory_bytes kv_events_config kv_offloading_backend kv_offloading_size
        kv_sharing_fast_prefill linear_backend long_prefill_token_threshold
        long_prefill_token_threshold_adaptive mamba_backend mamba_block_size mamba_cache_dtype
        mamba_cache_mode mamba_cache_philox_rounds mamba_prefill_backend mamba_ssm_cache_dtype
        mamba_ssu_algorithm max_async_kv_loads_per_step max_cudagraph_capture_size
        max_long_partial_prefills max_num_active_seqs max_num_inflight_kv_loads
        max_num_partial_prefills max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens
        max_num_seqs num_gpu_blocks_override optimization_level performance_mode
        pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight
        prefill_schedule_interval prefix_cache_retention_interval prefix_caching_hash_algo
        prefix_match_unit profiler_config reasoning_config replayssm_buffer_len scheduler_cls
        scheduler_reserve_full_isl scheduling_policy sparse_indexer_topk_backend stream_interval
        structured_outputs_config swa_bounded_replay use_replayssm watchdog_config watermark
        watermark_config
    """,
    "Attention's collectives, and settings of what is refused": """
        all2all_timeout_seconds cp_kv_cache_interleave_size cpu_distributed_timeout_seconds
        cpu_offload_params data_parallel_coordinator_startup_timeout_seconds dbo_schedule
        dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate disable_custom_all_reduce
        disable_nccl_for_dp_synchronization distributed_timeout_seconds dp_sync_interval
        elastic_ep_max_dp_size enable_batch_sharded_sampling enable_nccl_comm_suspend
        enable_shm_tensor_arena eplb_config fault_tolerance_config offload_backend
        offload_num_in_group offload_params offload_prefetch_step ray_workers_use_nsight
        sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names
    """,
    "Variables of those": """
        VLLM_ALLREDUCE_USE_FLASHINFER VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC
        VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_COMPILE_CACHE_SAVE_FORMAT VLLM_CPU_SGL_KERNEL
        VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION
        VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_DISTRIBUTED_USE_SPLIT_GROUP VLLM_DP_MASTER_IP
        VLLM_DP_MASTER_PORT VLLM_DP_RANK VLLM_DP_RANK_LOCAL VLLM_DSV41_EXPERT_COUNTS
        VLLM_FLASHINFER_ALLREDUCE_BACKEND VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE
        VLLM_FP8_MOE_REQUANT VLLM_FP8_MOE_REQUANT_ACT VLLM_GDN_DECODE_KERNEL
        VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
        VLLM_MOE_ROUTING_SIMULATION_STRATEGY VLLM_MOE_SKIP_PADDING
        VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD VLLM_RANDOMIZE_DP_DUMMY_INPUTS
        VLLM_RAY_DP_PACK_STRATEGY VLLM_RAY_DP_PLACEMENT_NODE_IPS
        VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD VLLM_STEP5_SHARD_SP_SHARED_EXPERT
        VLLM_TEST_FORCE_LOAD_FORMAT VLLM_TRITON_ATTN_USE_TD VLLM_TRITON_USE_TD VLLM_USE_AOT_COMPILE
        VLLM_USE_BYTECODE_HOOK VLLM_USE_DIRECT_DCP_A2A VLLM_USE_DIRECT_DCP_KV_GATHER
        VLLM_USE_DIRECT_DCP_Q_GATHER VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_USE_FASTOKENS
        VLLM_USE_FLASHINFER_SAMPLER VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_USE_FUSED_MQA_TOPK
        VLLM_USE_LAYERNAME VLLM_USE_MEGA_AOT_ARTIFACT VLLM_USE_MODELSCOPE VLLM_USE_NCCL_SYMM_MEM
        VLLM_USE_OINK_OPS VLLM_USE_PRECOMPILED VLLM_USE_PRECOMPILED_RUST
        VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE VLLM_USE_RAY_COMPILED_DAG_OVERLAP_COMM
        VLLM_USE_RAY_V2_EXECUTOR_BACKEND VLLM_USE_RAY_WRAPPED_PP_COMM VLLM_USE_RUST_BENCH
        VLLM_USE_SIMPLE_KV_OFFLOAD VLLM_USE_SPINLOOP_EXT VLLM_USE_STANDALONE_COMPILE
        VLLM_USE_TRITON_AWQ VLLM_V1_USE_OUTLINES_CACHE VLLM_VIDEO_LOADER_BACKEND
    """,
}
"""They act only on the parts of vLLM that AFD leaves as they are."""
