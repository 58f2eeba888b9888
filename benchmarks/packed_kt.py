"""kt-kernel 0.7.2 (KTransformers) as the peer of benchmarks/packed_experts.py."""

import functools

import torch
from kt_kernel import kt_kernel_ext as kt

from tests.experts.packed_cases import by_row

KERNELS = {
    "bf16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "fp8": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "int4": ("AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE"),
    "int4-32": ("AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE"),
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
}
"""The first that its build for this CPU has is the one that it would choose."""
GROUPS = {"fp8": 128, "int4": 32, "mxfp4": 32}
"""It has one for each kind. Given integers in groups of 128, it answers NaN and then crashes."""


@functools.cache
def _pool():
    config = kt.WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map = 1, [0]
    config.subpool_thread_count = [torch.get_num_threads()]
    return kt.CPUInfer(config)


def _stored(layer, which):
    """Codes and scales as a checkpoint has them, [experts, rows, ...]."""
    codes = (layer.up, layer.down)[which]
    if not layer.format.layouts:
        return codes, None
    packing = layer.format.packings[which]
    kind, scales = packing.layout.kind, packing.scales
    if kind == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu).bfloat16()
    scales = by_row(scales).repeat_interleave(packing.layout.group // GROUPS[kind], 2)
    return by_row(codes), scales[:, ::4].contiguous() if kind == "fp8" else scales


def kt_experts(name, layer, top_k, most_tokens):
    """A function like `CpuExperts(layer)`, for one of the `KERNELS`."""
    pool, count = _pool(), len(layer.up)
    on_gpu, places = torch.zeros(count, dtype=torch.bool), torch.arange(count)
    config = kt.moe.MOEConfig(count, top_k, *layer.sizes, on_gpu.data_ptr())
    config.pool, config.max_len = pool.backend_, max(most_tokens, 64)
    stored = _stored(layer, 0), _stored(layer, 1)
    for field, up, down in zip(("projs", "scales"), *stored, strict=True):
        parts = [None] * 3 if up is None else [*up.chunk(2, dim=1), down]
        for matrix, part in zip(("gate", "up", "down"), parts, strict=True):
            addresses = [0] * count if part is None else [each.data_ptr() for each in part]
            setattr(config, f"{matrix}_{field}", [addresses])
    if layouts := layer.format.layouts:
        config.quant_config.bits = 8 if name == "fp8" else 4
        config.quant_config.group_size = GROUPS[layouts[0].kind]
        config.quant_config.zero_point = False
    experts = next(getattr(kt.moe, k) for k in KERNELS[name] if hasattr(kt.moe, k))(config)
    pool.submit(experts.load_weights_task(places.data_ptr()))
    pool.sync()

    def call(hidden, ids, weights, kept=(on_gpu, places, stored)):
        size, out = torch.tensor([len(hidden)], dtype=torch.int32), torch.empty_like(hidden)
        tensors = ids.long(), weights, hidden, out
        pool.submit(
            experts.forward_task(size.data_ptr(), top_k, *[x.data_ptr() for x in tensors], False)
        )
        pool.sync()
        return out

    return call
