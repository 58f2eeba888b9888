"""vLLM's own choice of an expert kernel and its own methods, on stand-ins for GPUs."""

import contextlib
import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle import fp8, nvfp4, unquantized
from vllm.model_executor.layers.quantization import fp8 as fp8_methods
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.ffn import engine
from afdserve.vllm_plugin.ffn.kernel_choice import method_for, suitable_backends
from afdserve.vllm_plugin.seam import RemoteExperts
from tests.quantised.layers import moe_config
from tests.quantised.writers import LAYOUTS

A100, H100, B200 = (8, 0), (9, 0), (10, 0)
FP8 = "fp8", {"quant_method": "fp8"}
NVFP4 = "modelopt_fp4", {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED_NVFP4 = "compressed-tensors", {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"weights": {"type": "float", "num_bits": 4}}},
}  # fmt: skip
ORACLES = {
    "fp8": lambda moe: fp8.select_fp8_moe_backend(
        moe, keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
    ),
    "nvfp4": lambda moe: nvfp4.select_nvfp4_moe_backend(moe, keys.kNvfp4Static, keys.kNvfp4Dynamic),
    "none": unquantized.select_unquantized_moe_backend,
}


@contextlib.contextmanager
def card(capability):
    # Imported under the stand-in, these would look for a real card.
    importlib.import_module("vllm.model_executor.layers.quantization.online.base")
    for backend in ("triton", "marlin"):
        fp8.backend_to_kernel_cls(fp8.map_fp8_backend(backend))
    traits = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda *_, **__: DeviceCapability(*capability)),
        "supports_fp8": classmethod(lambda _: capability >= (8, 9)),
    }
    with mock.patch.multiple(type(current_platform), **traits):
        yield


def chosen(capability, checkpoint, layer, given="auto"):
    name, settings = checkpoint
    config = SimpleNamespace(quantization_config=settings)
    backends = suitable_backends(SimpleNamespace(quantization=name, hf_config=config))
    moe = moe_config(8, 256, 256, torch.bfloat16, moe_backend=given)

    def build():
        kind = UnquantizedFusedMoEMethod if layer == "none" else fp8_methods.Fp8MoEMethod
        if layer == "none" and moe.moe_backend == "marlin":
            return mock.Mock(kind, is_monolithic=False)  # As vLLM 0.35, which then chooses freely.
        kernel = ORACLES[layer](moe)[1]
        return mock.Mock(kind, is_monolithic=kernel.is_monolithic(), kernel=kernel.__name__)

    with set_current_vllm_config(VllmConfig()), card(capability):
        return method_for(moe, backends, build).kernel


@pytest.mark.parametrize(
    ("capability", "checkpoint", "layer", "kernel"),
    [
        (H100, (None, None), "none", "TritonExperts"),
        (H100, FP8, "fp8", "TritonExperts"),
        (A100, FP8, "fp8", "MarlinExperts"),
        (A100, FP8, "none", "TritonExperts"),
        (B200, NVFP4, "nvfp4", "MarlinExperts"),
        (B200, COMPRESSED_NVFP4, "nvfp4", "MarlinExperts"),
        (B200, NVFP4, "none", "TritonExperts"),
    ],
)
def test_each_card_and_layer_gets_a_kernel_that_it_can_run(capability, checkpoint, layer, kernel):
    assert chosen(capability, checkpoint, layer) == kernel


def test_a_kernel_that_was_asked_for_is_not_replaced_and_the_advice_suits_the_format():
    with pytest.raises(ConfigError, match=r"not supported for NvFP4.* --moe-backend marlin here"):
        chosen(B200, NVFP4, "nvfp4", given="triton")


def test_a_kernel_that_routes_is_passed_over():
    moe = SimpleNamespace(moe_backend="auto")
    build = lambda: SimpleNamespace(is_monolithic=moe.moe_backend == "auto")  # noqa: E731
    assert not method_for(moe, ("auto", "marlin"), build).is_monolithic
    assert moe.moe_backend == "marlin"


@pytest.mark.parametrize(("on_gpu", "sparse"), [(True, True), (True, False), (False, True)])
def test_only_sparse_attention_on_a_gpu_takes_the_attention_ranks_flags(on_gpu, sparse):
    support = SimpleNamespace(has_vllm_experts=on_gpu)
    flags = ["model", "--kv-cache-dtype", "fp8", "--attention-backend", "FLASHMLA_SPARSE"]
    text = type("Config", (), {"index_topk": 512} if sparse else {})()

    def create(args):
        return mock.Mock(args=args, model_config=mock.Mock(hf_text_config=text))

    with (
        mock.patch.multiple(engine, support_for=lambda: support, check_model=mock.Mock()),
        mock.patch.object(engine.AsyncEngineArgs, "__post_init__"),
        mock.patch.object(engine.AsyncEngineArgs, "create_engine_config", create),
    ):
        args = engine.ffn_config(flags, 1).args
    expected = ("fp8", "FLASHMLA_SPARSE") if on_gpu and sparse else ("auto", None)
    assert (args.kv_cache_dtype, args.attention_backend) == expected
    assert hasattr(text, "index_topk") == (on_gpu and sparse)


@pytest.mark.parametrize(("width", "ranks"), [(1536, 8), (768, 4), (768, 2)])
def test_tensor_parallel_attention_need_not_cut_fp8_blocks_evenly(width, ranks):
    quantisation = fp8_methods.Fp8Config(True, weight_block_size=[128, 128])
    moe = moe_config(8, 256, width, torch.bfloat16, tp_size=ranks, moe_backend="triton")
    manager = mock.Mock(routing_tables=None, expert_map=None, expert_mask=None)
    with (
        set_current_vllm_config(VllmConfig()),
        card(H100),
        mock.patch("vllm.distributed.parallel_state._TP", SimpleNamespace(world_size=ranks)),
    ):
        layer = RemoteExperts("experts", torch.bfloat16, moe, quantisation, manager)
    assert layer.w2_weight.is_meta and layer.w2_weight.shape[-1] in (width, width // ranks)


def test_an_attention_rank_passes_over_the_biases_that_gptqs_writers_make_up():
    writer, settings = LAYOUTS["gptq"]
    moe = moe_config(2, 256, 128, torch.bfloat16)
    manager = mock.Mock(routing_tables=None, expert_map=None, expert_mask=None)
    manager.num_fused_shared_experts = 0
    with (
        set_current_vllm_config(VllmConfig()),
        card(H100),
        mock.patch("vllm.distributed.parallel_state._TP", SimpleNamespace(world_size=1)),
    ):
        quantisation = get_quantization_config("gptq").from_config(settings)
        layer = RemoteExperts("experts", torch.bfloat16, moe, quantisation, manager)
    stored, _ = writer(torch.randn(256, 128))
    weights = [(f"0.down_proj.{part}", stored[part]) for part in ("bias", "qweight")]
    assert list(layer.load_weights(weights)) == ["w2_qweight"]
