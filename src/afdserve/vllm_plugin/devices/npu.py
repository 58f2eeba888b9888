"""What differs under vllm-ascend: its settings, the seam under its MoE runner, and FFN start-up.

vllm-ascend is imported inside functions, because it must be the one to import itself first.
"""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import op_registry_oot

from afdserve.config import AfdConfig
from afdserve.errors import ConfigError
from afdserve.exchange.transports import without_shared_lanes
from afdserve.logs import log
from afdserve.vllm_plugin.choices.ascend import refuse_on_ascend, refuse_quantised
from afdserve.vllm_plugin.compat import ascend_runner
from afdserve.vllm_plugin.devices.accelerator import AcceleratorSupport
from afdserve.vllm_plugin.seam import RemoteExperts, RemoteMethod

CHECKED_VERSION = "0.26.0rc1"
WORKER = "NPUWorker"
META_UNSAFE_OP = "DeepseekScalingRotaryEmbedding"
"""vllm-ascend's version fills a table on the NPU from tensors on the default device."""
REQUEST_FIELDS = (
    "seq_lens_cpu", "num_computed_tokens_cpu", "group_len", "group_key_idx", "group_key_cache_idx",
)  # fmt: skip
"""What `AscendCommonAttentionMetadata` adds for each request."""


def adjust_arguments(args: Any, config: AfdConfig) -> None:
    """An attention rank's `EngineArgs`, before vllm-ascend draws conclusions from them."""
    refuse_on_ascend(vars(args), config)
    compilation = args.compilation_config
    # Asked for full graphs, vllm-ascend drops the splitting ops and captures inside its compiler.
    asked = compilation.cudagraph_mode
    if asked is not None and asked.has_full_cudagraphs():
        compilation.cudagraph_mode = CUDAGraphMode.PIECEWISE
        log.info("HCCL stays outside graphs, so cudagraph_mode %s becomes PIECEWISE.", asked.name)
    compilation.splitting_ops = compilation.splitting_ops or None
    # With torch 2.10 this would pass our op a placeholder instead of the layer's name.
    compilation.fast_moe_cold_start = False


def check_config(vllm_config: VllmConfig) -> None:
    """An attention rank's configuration, once vllm-ascend has completed it."""
    refuse_quantised(vllm_config.model_config.quantization)
    worker = vllm_config.parallel_config.worker_cls
    if not worker.endswith(WORKER):
        raise ConfigError(
            f"AFD on Ascend needs vllm-ascend's {WORKER}, and this would run {worker}. Use an "
            "Atlas A2 or later, without --worker-cls."
        )
    if (installed := version("vllm-ascend")) != CHECKED_VERSION:
        log.warning(
            "afdserve is written for vllm-ascend %s, and this is %s.", CHECKED_VERSION, installed
        )


class AscendRemoteMethod(RemoteMethod):
    """vllm-ascend's runner leaves routing to the method, and runs the shared experts after it."""

    def __init__(self, moe: Any, tid2eid: torch.Tensor | None) -> None:
        super().__init__(moe)
        self._tid2eid = tid2eid

    def apply(  # type: ignore[override]
        self,
        *,
        layer: RemoteExperts,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        top_k: int,
        renormalize: bool,
        use_grouped_topk: bool,
        num_experts: int,
        topk_group: int | None,
        num_expert_group: int | None,
        custom_routing_function: Any,
        scoring_func: str,
        routed_scaling_factor: float,
        e_score_correction_bias: torch.Tensor | None,
        **for_local_experts: Any,
    ) -> Any:
        from vllm_ascend.ops.fused_moe.experts_selector import select_experts
        from vllm_ascend.ops.fused_moe.moe_comm_method import FusedExpertsResult

        weights, ids = select_experts(
            x,
            router_logits,
            top_k,
            use_grouped_topk=use_grouped_topk,
            renormalize=renormalize,
            num_experts=num_experts,
            topk_group=topk_group,
            num_expert_group=num_expert_group,
            custom_routing_function=custom_routing_function,
            scoring_func=scoring_func,
            routed_scaling_factor=routed_scaling_factor,
            e_score_correction_bias=e_score_correction_bias,
            tid2eid=self._tid2eid,
        )
        return FusedExpertsResult(routed_out=super().apply(layer, x, weights, ids, None, None))


def restore_seam(model: torch.nn.Module) -> None:
    """Call before weights load. Each runner gave its layer a method that computes locally."""
    from vllm_ascend.ops.fused_moe.fused_moe import AscendMoERunner

    for runner in model.modules():
        if isinstance(runner, AscendMoERunner):
            layer = runner.routed_experts
            del layer.quant_method  # It is a submodule, and ours is not.
            layer.quant_method = AscendRemoteMethod(layer.moe_config, runner.tid2eid)


class Support(AcceleratorSupport):
    backend = "npu"
    cuts_requests = False  # Its back ends choose kernels by the state of the step's requests.

    def adjust_arguments(self, args: Any, config: AfdConfig) -> None:
        super().adjust_arguments(args, config)
        settings = args.additional_config["afd"]
        settings.pop("afd_connector", None)
        settings["connector"] = without_shared_lanes(config, "Ascend")
        adjust_arguments(args, config)

    def adjust_config(self, vllm_config: VllmConfig, config: AfdConfig) -> None:
        super().adjust_config(vllm_config, config)
        check_config(vllm_config)

    def check_micro_batches(self, vllm_config: VllmConfig) -> None:
        log.warning(
            "--enable-dbo has never run on an NPU. Compare the answers with and without it."
        )

    def build_half(
        self, build: Callable[[Any], Any], half: Any, tokens: range, requests: slice
    ) -> Any:
        padded = half.num_input_tokens - tokens.start if tokens.start else len(tokens)
        whole = {name: getattr(half, name) for name in REQUEST_FIELDS}
        own = {name: values[requests] for name, values in whole.items() if values is not None}
        metadata = build(half.replace(num_input_tokens=padded, **own))
        # MLA's builder returns views of one rotary table, which it fills anew for the other half.
        if (decode := getattr(metadata, "decode", None)) is not None:
            decode.cos, decode.sin = decode.cos.clone(), decode.sin.clone()
        return metadata

    def begin_turn(self, whole: Any, tokens: slice) -> None:
        from vllm_ascend.ops import rotary_embedding

        own = get_forward_context()
        own.num_tokens = tokens.stop - tokens.start
        own.input_ids = None if whole.input_ids is None else whole.input_ids[tokens]
        if rotary_embedding._cos_slice is not None:  # The runner fills them for the whole step.
            rotary_embedding._cos_slice = rotary_embedding._cos[:, tokens]
            rotary_embedding._sin_slice = rotary_embedding._sin[:, tokens]

    def prepare_model(self, model: torch.nn.Module, worker: Any) -> None:
        restore_seam(model)
        super().prepare_model(model, worker)

    def prepare_ffn_rank(self, vllm_config: VllmConfig) -> None:
        """What vllm-ascend's worker does before it builds a model, as far as the meta device
        allows. vLLM's parallel groups exist by now, so they stay on Gloo."""
        from vllm_ascend.utils import adapt_patch, register_ascend_customop

        adapt_patch()
        # Its attention back ends can only be constructed by its own layers.
        register_ascend_customop(vllm_config)
        op_registry_oot.pop(META_UNSAFE_OP, None)
        ascend_runner.install()
