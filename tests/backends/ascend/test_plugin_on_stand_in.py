"""The Ascend settings and seam, with vLLM's real layers under a stand-in for vllm-ascend."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CompilationConfig, CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import FusedMoE

from afdserve.backends import devices
from afdserve.config import parse_config
from afdserve.errors import ConfigError
from afdserve.exchange.control.messages import StepCounters
from afdserve.vllm_plugin.attention.micro_batches import MicroBatchSwitch
from afdserve.vllm_plugin.attention.runner import Step
from afdserve.vllm_plugin.compat.runner_v1 import Runner
from afdserve.vllm_plugin.devices import npu as ascend
from afdserve.vllm_plugin.ffn.shard import ShardExperts
from afdserve.vllm_plugin.seam import RemoteExperts, Seam, replace_routed_experts
from tests import toy
from tests.backends.ascend import stand_in_vllm_ascend


@pytest.fixture
def build_layer(install_stand_in):
    """Builds a toy MoE layer under whichever runner is the stand-in's default by then."""
    install_stand_in(stand_in_vllm_ascend.MODULES)
    patch = sys.modules["vllm_ascend.patch.platform.patch_fused_moe"]

    def build(kind, **options):
        with mock.patch("afdserve.vllm_plugin.seam.get_model_architecture"):
            replace_routed_experts(kind, None)
        return FusedMoE(
            toy.EXPERTS, toy.TOP_K, toy.HIDDEN, toy.WIDTH, prefix="layers.0.experts",
            tp_size=1, dp_size=1, pcp_size=1, runner_cls=patch._DefaultAscendMoERunner, **options,
        )  # fmt: skip

    with mock.patch.dict(op_registry_oot), set_current_vllm_config(VllmConfig()):
        yield build


def test_attention_routes_there_holds_no_weights_and_calls_the_service(build_layer):
    runner = build_layer(RemoteExperts, renormalize=False, routed_scaling_factor=2.5)
    layer = runner.routed_experts
    ascend.restore_seam(runner)
    assert all(parameter.is_meta for parameter in layer.parameters())
    layer.quant_method.process_weights_after_loading(layer)
    assert not list(layer.parameters())

    hidden = toy.batch(6)[0]
    logits = hidden[:, : toy.EXPERTS]
    weights, ids = logits.softmax(-1).topk(toy.TOP_K)
    with toy.Deployment(connector="collective") as deployment:
        deployment.ffn()
        layer.seam, layer.index = Seam(deployment.attention(), MicroBatchSwitch()), 2
        answer = runner(hidden, logits)
    torch.testing.assert_close(answer, toy.expected(2, hidden, ids, 2.5 * weights))


@pytest.fixture
def second_shard():
    with mock.patch.multiple(ShardExperts, create=True, shard=1, shards=2, home=toy.CPU):
        yield ShardExperts


def test_an_ffn_rank_builds_its_shard_alone_on_the_meta_device(build_layer, second_shard):
    with pytest.raises(ValueError, match="every expert"):
        build_layer(second_shard)
    ascend.Support().prepare_ffn_rank(None)
    with set_current_vllm_config(VllmConfig()), torch.device("meta"):
        layer = build_layer(second_shard, runner_args={"tid2eid": torch.zeros(1)}).routed_experts
    assert len(layer.w13_weight) == len(layer.held) < toy.EXPERTS
    assert layer.w13_weight.device == toy.CPU
    assert "RMSNorm" in op_registry_oot and "DeepseekScalingRotaryEmbedding" not in op_registry_oot


def test_an_activation_known_only_to_the_runner_is_refused(build_layer, second_shard):
    ascend.Support().prepare_ffn_rank(None)
    with pytest.raises(ConfigError, match="SimpleNamespace"):
        build_layer(second_shard, runner_args={"runtime_activation": SimpleNamespace()})


def arguments(afd=None, others=None, graphs=None, returns_experts=False):
    args = SimpleNamespace(
        additional_config={**(others or {}), "afd": afd or {}},
        compilation_config=CompilationConfig(**graphs or {}),
        enable_return_routed_experts=returns_experts,
    )
    ascend.Support().adjust_arguments(args, parse_config(afd or {}))
    return args


def adjusted(*settings, **more):
    return arguments(*settings, **more).compilation_config


def test_auto_means_the_collective_connector():
    assert arguments({"afd_connector": "auto"}).additional_config["afd"] == {
        "connector": "collective"
    }


@pytest.mark.parametrize(
    ("asked", "given"),
    [
        ("FULL", CUDAGraphMode.PIECEWISE),
        ("FULL_DECODE_ONLY", CUDAGraphMode.PIECEWISE),
        ("FULL_AND_PIECEWISE", CUDAGraphMode.PIECEWISE),
        ("NONE", CUDAGraphMode.NONE),
    ],
)
def test_full_graphs_become_piecewise_before_the_platform_sees_them(asked, given):
    compilation = adjusted(graphs={"cudagraph_mode": asked, "splitting_ops": []})
    assert (compilation.cudagraph_mode, compilation.splitting_ops) == (given, None)
    assert compilation.fast_moe_cold_start is False


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"others": {"enable_flashcomm1": True}}, "enable_flashcomm1"),
        ({"others": {"eplb_config": {"dynamic_eplb": True}}}, "dynamic_eplb"),
        ({"others": {"finegrained_tp_config": {"mlp_tensor_parallel_size": 2}}}, "finegrained"),
        ({"afd": {"connector": "local"}}, "Ascend has no local connector"),
        ({"returns_experts": True}, "--enable-return-routed-experts"),
        ({"afd": {"attention_devices": [0, 1], "ffn_devices": [1]}}, "NPU 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, named):
    with pytest.raises(ConfigError, match=named):
        adjusted(**settings)


def test_sequence_parallelism_from_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")
    with pytest.raises(ConfigError, match="Unset VLLM_ASCEND_ENABLE_FLASHCOMM1"):
        adjusted()


def test_settings_that_are_switched_off_and_ffn_ranks_on_the_cpu_pass():
    off = {"eplb_config": {"dynamic_eplb": False}, "finegrained_tp_config": {"mlp": 0}}
    places = {"attention_devices": [0], "ffn_devices": ["cpu", "cpu"]}
    assert adjusted(places, off).cudagraph_mode is None


@pytest.mark.parametrize(
    ("quantization", "worker", "named"),
    [("ascend", "worker.NPUWorker", "quantised with ascend"), (None, "NPUWorker310", "310")],
)
def test_quantised_experts_and_other_workers_are_refused(quantization, worker, named):
    config = SimpleNamespace(
        model_config=SimpleNamespace(quantization=quantization),
        parallel_config=SimpleNamespace(worker_cls=worker),
    )
    with pytest.raises(ConfigError, match=named):
        ascend.check_config(config)


def test_dummy_runs_are_not_counted_as_steps():
    class StandInRunner:
        device = SimpleNamespace(type="npu")

        def _dummy_run(self):
            return self._model_forward()

        def _model_forward(self):
            return "output"

    runner = type("Runner", (Runner, StandInRunner), {})()
    exchange = mock.MagicMock(counters=StepCounters())
    runner.afd_seam, runner.afd_step = Seam(exchange, MicroBatchSwitch()), Step(1, 1, None, True)
    assert runner._dummy_run() == runner._model_forward() == "output"
    assert exchange.counters.steps == 1


def test_a_rank_on_the_cpu_leaves_the_ascend_plugins_out(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: name == "vllm_ascend")
    assert devices.cpu_environment(beside_accelerators=True)["VLLM_PLUGINS"] == "afd"
