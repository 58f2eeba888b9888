"""A stand-in for the parts of vllm-ascend that the Ascend path meets. It is not vllm-ascend.

Its runner has the habits that matter to us: it gives the layer a method of its own, insists that
the layer holds every expert, and leaves routing to the method.
"""

import sys
from dataclasses import dataclass

import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.attention.backend import CommonAttentionMetadata

ROTARY = "vllm_ascend.ops.rotary_embedding"


@dataclass
class FusedExpertsResult:
    routed_out: torch.Tensor


def select_experts(
    hidden_states, router_logits, top_k, renormalize, routed_scaling_factor, tid2eid, **grouping
):
    weights, ids = router_logits.softmax(-1).topk(top_k)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights * routed_scaling_factor, ids.int()


class AscendMoERunner(MoERunner):
    def __init__(self, tid2eid=None, runtime_activation=None, **arguments):
        super().__init__(**arguments)
        if self.moe_config.num_local_experts != self.moe_config.num_experts:
            raise ValueError("the layer must hold every expert")
        self.tid2eid = tid2eid
        self.routed_experts.quant_method = torch.nn.Module()

    def forward(self, hidden, logits):
        layer = self.routed_experts
        routing = (
            "top_k", "renormalize", "use_grouped_topk", "topk_group", "num_expert_group",
            "custom_routing_function", "scoring_func", "routed_scaling_factor",
            "e_score_correction_bias",
        )  # fmt: skip
        return layer.quant_method.apply(
            layer=layer,
            x=hidden,
            router_logits=logits,
            num_experts=self.moe_config.num_experts,
            expert_map=None,
            **{name: getattr(layer, name) for name in routing},
        ).routed_out


def register_ascend_customop(vllm_config=None):
    op_registry_oot.update(DeepseekScalingRotaryEmbedding=object, RMSNorm=object)


@dataclass
class AscendCommonAttentionMetadata(CommonAttentionMetadata):
    seq_lens_cpu: torch.Tensor = None
    num_computed_tokens_cpu: torch.Tensor = None
    group_len: torch.Tensor = None
    group_key_idx: torch.Tensor = None
    group_key_cache_idx: torch.Tensor = None
    num_input_tokens: int = 0


def get_cos_and_sin_mla(positions, use_cache):
    """Like the next one, it fills tables of its module from their first row."""
    own, rows = sys.modules[ROTARY], len(positions)
    pairs = (own._cos_mla, own._cos_cache), (own._sin_mla, own._sin_cache)
    return [table[:rows].copy_(values[positions, None, None]) for table, values in pairs]


def update_cos_sin(positions):
    own, rows = sys.modules[ROTARY], len(positions)
    cos, sin = own._cos_sin_cache[None, positions, None].chunk(2, -1)
    own._cos_slice = own._cos[:, :rows].copy_(cos)
    own._sin_slice = own._sin[:, :rows].copy_(sin)


def get_cos_and_sin_slice():
    return sys.modules[ROTARY]._cos_slice, sys.modules[ROTARY]._sin_slice


MODULES = {
    "vllm_ascend.attention.utils": {"AscendCommonAttentionMetadata": AscendCommonAttentionMetadata},
    ROTARY: {x.__name__: x for x in (get_cos_and_sin_mla, update_cos_sin, get_cos_and_sin_slice)},
    "vllm_ascend.ops.fused_moe.experts_selector": {"select_experts": select_experts},
    "vllm_ascend.ops.fused_moe.fused_moe": {"AscendMoERunner": AscendMoERunner},
    "vllm_ascend.ops.fused_moe.moe_comm_method": {"FusedExpertsResult": FusedExpertsResult},
    "vllm_ascend.patch.platform.patch_fused_moe": {"_DefaultAscendMoERunner": AscendMoERunner},
    "vllm_ascend.utils": {
        "adapt_patch": lambda is_global_patch=False: None,
        "register_ascend_customop": register_ascend_customop,
    },
}
