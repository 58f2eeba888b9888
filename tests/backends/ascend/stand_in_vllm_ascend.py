"""A stand-in for the parts of vllm-ascend that the Ascend path meets. It is not vllm-ascend.

Its runner has the habits that matter to us: it gives the layer a method of its own, insists that
the layer holds every expert, and leaves routing to the method.
"""

from dataclasses import dataclass

import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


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


MODULES = {
    "vllm_ascend.ops.fused_moe.experts_selector": {"select_experts": select_experts},
    "vllm_ascend.ops.fused_moe.fused_moe": {"AscendMoERunner": AscendMoERunner},
    "vllm_ascend.ops.fused_moe.moe_comm_method": {"FusedExpertsResult": FusedExpertsResult},
    "vllm_ascend.patch.platform.patch_fused_moe": {"_DefaultAscendMoERunner": AscendMoERunner},
    "vllm_ascend.utils": {
        "adapt_patch": lambda is_global_patch=False: None,
        "register_ascend_customop": register_ascend_customop,
    },
}
