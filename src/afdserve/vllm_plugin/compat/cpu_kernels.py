"""Points vLLM's CPU code paths that need its compiled kernels at portable ones.

Only the portable platform's worker installs this.
"""

from vllm.model_executor.layers import utils
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.sample import rejection_sampler

from afdserve.vllm_plugin.compat import replace
from afdserve.vllm_plugin.cpu import speculation
from afdserve.vllm_plugin.cpu.linear import prepare_linear
from afdserve.vllm_plugin.cpu.linear_attention import gated_delta_net


def install() -> None:
    replace(utils, "dispatch_cpu_unquantized_gemm", prepare_linear)
    replace(gdn_attention, "cpu_gdn_attention_core", gated_delta_net)
    replace(rejection_sampler, "rejection_sample", speculation.verify)
    replace(rejection_sampler, "expand_batch_to_tokens", speculation.per_token)
