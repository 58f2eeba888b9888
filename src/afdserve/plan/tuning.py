"""Every constant of the planner's speeds. docs/planning.md gives the origin of each."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """`read` and `matmul` are shares of the GPU's measured rates."""

    # An engine, less its routed experts.
    attention_read: float = 0.97
    attention_matmul: float = 0.6
    layer_s: float = 46e-6
    layer_token_s: float = 0.16e-6
    host_request_s: float = 48e-6
    """The engine's CPU time for a request in a step, which runs beside the GPU's work."""
    expert_call_s: float = 12e-6
    vllm_read: float = 0.91
    vllm_matmul: float = 0.47

    # afdserve's own costs, which change with its code.
    exchange_s: float = 12e-6
    """On an attention rank, for each layer."""
    front_s: float = 18e-6
    """Of a half's layer, what a second stream runs beside the other half's attention."""
    batch_s: float = 8e-6
    """On an FFN rank's GPU, for each batch."""
    launch_s: float = 5e-6
    """On an FFN rank's host, for each batch."""
    request_s: float = 6.6e-6
    """On an FFN rank's host, for each request that comes over the network."""
    relay_s: float = 265e-6
    """What the relay adds to a round trip between hosts."""
    afd_read: float = 0.97
    afd_matmul: float = 0.77
    afd_fp8_matmul: float = 0.93
    """Of the 16-bit rate."""
    cores_call_s: float = 65e-6
    """For a CPU FFN rank to take a request and answer it."""
    cores_flops: float = 2e12
    fetch_beside_cores: float = 0.85
    """Of the sum of their rates, what the host's memory gives PCIe and the cores together."""

    # Several GPUs.
    link_rate: float = 0.8
    """Of the line rate."""
    all_to_all_s: float = 25e-6
    """For each dispatch and each combine."""
    reduce_s: float = 39e-6
    """For each all-reduce."""
    narrow_matmul: float = 1.43
    """The share of its peak that a tuned FP8 or FP4 kernel reaches, over a 16-bit kernel's."""
    not_overlapped: float = 0.63
    """Of the shorter of two parts that overlap, where DeepEP's kernels join them."""
    skew: float = 0.57
    """The standard deviation of the experts' loads, over their mean."""


DEFAULT_TUNING = Tuning()
