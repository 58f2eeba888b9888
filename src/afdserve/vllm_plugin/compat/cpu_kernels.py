"""Points two of vLLM's CPU code paths, which need its compiled kernels, at portable ones.

Only the portable platform's worker installs this.
"""

from vllm.model_executor.layers import utils
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

from afdserve.vllm_plugin.compat import hook
from afdserve.vllm_plugin.cpu.linear import prepare_linear
from afdserve.vllm_plugin.cpu.linear_attention import gated_delta_net


def install() -> None:
    hook(utils, "dispatch_cpu_unquantized_gemm")
    utils.dispatch_cpu_unquantized_gemm = prepare_linear
    hook(gdn_attention, "cpu_gdn_attention_core")
    gdn_attention.cpu_gdn_attention_core = gated_delta_net
