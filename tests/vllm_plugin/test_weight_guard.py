"""Every method of vLLM's workers is either refused, or known not to miss the experts."""

import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.attention import worker
from afdserve.vllm_plugin.compat import sleep

GPU = "vllm.v1.worker.gpu_worker.Worker"
CPU = "vllm.v1.worker.cpu_worker.CPUWorker"
PORTABLE = "afdserve.vllm_plugin.cpu.worker.PortableCpuWorker"

REFUSED = {
    "apply_model", "compute_weight_checksums", "elastic_ep_execute",
    "finish_weight_update", "init_weight_transfer_engine", "reload_weights",
    "reset_weights", "save_sharded_state", "save_tensorized_model", "sleep",
    "start_draft_weight_update", "start_weight_update", "update_weights",
}  # fmt: skip
PARTLY_REFUSED = {"add_lora", "load_model", "discard"}
THROUGH_THE_SEAM = {
    "compile_or_warm_up_model", "determine_available_memory", "execute_dummy_batch",
    "execute_model", "probe_forward", "sample_tokens", "shutdown",
}  # fmt: skip
LEAVE_WEIGHTS_ALONE = {
    "annotate_profile", "check_health", "checkpoint_prepare", "checkpoint_restore",
    "disable_extensible_kv_cache", "extend_kv_cache", "extensible_kv_cache_unsupported_reason",
    "flush_aux_output", "get_cache_block_size_bytes",
    "get_compilation_match_table", "get_draft_model",
    "get_encoder_timing_stats", "get_kv_cache_layer_configs", "get_kv_cache_spec",
    "get_kv_connector_handshake_metadata", "get_model", "get_model_inspection",
    "get_supported_kv_cache_layouts", "get_supported_tasks", "handle_ft_command",
    "has_incomplete_weight_update", "init_device", "initialize_from_config", "list_loras",
    "next_kv_transfer_poll_time", "notify_kv_cache_ready", "poll_kv_transfers", "profile",
    "release_late_interaction_query_cache", "reset_encoder_cache", "reset_mm_cache",
    "set_kv_cache_layout", "set_kv_cache_reclaimable", "set_mamba_block_size",
    "shutdown_weight_transfer_engine", "supports_draft_weight_updates", "synchronize_device",
    "take_draft_token_ids", "update_config", "update_max_model_len", "wake_up", "pin_lora",
    "remove_lora",
}  # fmt: skip


def unstarted(kind, rank=0, ranks=1, executor="mp"):
    made = object.__new__(kind)
    made.rank, made.lora_config = rank, None
    made.parallel_config = SimpleNamespace(world_size=ranks, distributed_executor_backend=executor)
    return made


@pytest.mark.parametrize("base", [GPU, CPU])
def test_every_method_is_classified(base):
    methods = inspect.getmembers(resolve_obj_by_qualname(base), inspect.isroutine)
    public = {name for name, _ in methods if not name.startswith("_")}
    assert "reload_weights" in public
    assert public - REFUSED - PARTLY_REFUSED - THROUGH_THE_SEAM - LEAVE_WEIGHTS_ALONE == set()


@pytest.mark.parametrize("base", [GPU, CPU, PORTABLE])
def test_an_attention_rank_refuses_in_one_line(base):
    rank = unstarted(worker._worker_class(base))
    for method in [*REFUSED, "discard"]:
        with pytest.raises(ConfigError, match=f"^{method} is refused[^\n]*$"):
            getattr(rank, method)(("weights",))


def test_an_unsplit_portable_worker_refuses_too():
    rank = unstarted(resolve_obj_by_qualname(PORTABLE))
    for method in REFUSED - {"sleep"}:
        with pytest.raises(ConfigError, match=f"^{method} is refused"):
            getattr(rank, method)()


@pytest.mark.parametrize(("executor", "failing"), [("mp", [1]), ("external_launcher", [0, 1])])
def test_no_reply_follows_a_failure_in_an_executor(executor, failing):
    failed = []
    for rank in range(2):
        try:
            unstarted(worker._worker_class(GPU), rank, 2, executor).reload_weights()
        except ConfigError:
            failed.append(rank)
    assert failed == failing


def test_the_model_loads_once_and_the_cache_may_be_discarded():
    vllms = type("Worker", (), {"load_model": mock.Mock(), "discard": mock.Mock()})
    rank = unstarted(type("Guarded", (worker.SplitWeightGuard, vllms), {}))
    rank.load_model()
    with pytest.raises(ConfigError, match="load_model is refused"):
        rank.load_model()
    rank.discard(("kv_cache",))
    assert (vllms.load_model.call_count, vllms.discard.call_count) == (1, 1)


@pytest.mark.parametrize("kind", [AsyncLLM, LLMEngine])
def test_sleep_is_refused_before_the_engine_pauses(kind):
    sleep.install()
    engine = mock.Mock(vllm_config=SimpleNamespace(additional_config={"afd": {}}))
    with pytest.raises(ConfigError, match="sleep is refused"):
        kind.sleep(engine)
    assert engine.mock_calls == []


@pytest.mark.parametrize(("settings", "level"), [({"afd": {}}, 0), ({}, 1)])
def test_a_pause_and_an_unsplit_engines_sleep_pass(settings, level):
    sleep.install()
    engine = mock.Mock(vllm_config=SimpleNamespace(additional_config=settings))
    LLMEngine.sleep(engine, level=level)
    assert engine.engine_core.sleep.call_args.args[0] == level
