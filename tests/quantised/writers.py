"""Quantises a matrix in each layout, with the format's own library or vLLM's wherever one has it.

A writer gives the tensors by the suffix of their names, and the float32 values that they stand for.
"""

import functools

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.platforms import current_platform

FP8 = torch.float8_e4m3fn
FP8_MAX, FP4_MAX = 448, 6
UNQUANTISED = ["lm_head", "re:.*mlp.gate$"]


def _largest(weight, block):
    """The largest magnitude in each block. The last blocks may be short."""
    return torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]


def _fp8(weight, block):
    """Each scale is up to four times what it need be, so that a neighbour's is a wrong one."""
    scale = _largest(weight, block) / FP8_MAX
    scale *= 4 ** torch.rand(scale.shape)
    args = QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=list(block))
    codes = quantize(weight, scale, None, args, dtype=FP8)
    return codes, scale, dequantize(codes, scale, args=args, dtype=torch.float32)


def fp8_blocks(weight, scale_name="weight_scale_inv", block=(128, 128)):
    codes, scale, values = _fp8(weight, block)
    return {"weight": codes, scale_name: scale}, values


def fp8_rows(weight):
    codes, scale, values = _fp8(weight, (1, weight.shape[1]))
    return {"weight": codes, "weight_scale": scale}, values


def fp8_tensor(weight):
    codes, scale, values = _fp8(weight, weight.shape)
    unused = torch.tensor(32 / FP8_MAX)
    return {"weight": codes, "weight_scale": scale.squeeze(), "input_scale": unused}, values


def column_groups(columns, group, shuffled):
    """A shuffled order depends only on the width, as gate's and up's are the same."""
    draw = torch.Generator().manual_seed(columns)
    places = torch.randperm(columns, generator=draw) if shuffled else torch.arange(columns)
    return (places // group).int()


def _integers(weight, groups, symmetric, bits=4):
    """Codes, float16 scales and zero points. Zero points take every value, 0 and 15 included."""
    middle = 2 ** (bits - 1)
    count = int(groups.max()) + 1
    largest = [weight[:, groups == group].abs().amax(1) for group in range(count)]
    scales = (torch.stack(largest, 1) / (middle - 1)).half()
    zeros = torch.full(scales.shape, middle)
    if not symmetric:
        zeros += torch.randint(-1, 2, scales.shape)
        zeros[: 2 * middle, 0] = torch.arange(2 * middle)[: len(zeros)]
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1)
    return codes.int(), scales, zeros.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(weight, group=128):
    groups = column_groups(weight.shape[1], group, shuffled=False)
    codes, scales, zeros, values = _integers(weight, groups, symmetric=False)
    qweight, qzeros = (quant_utils.awq_pack(x.T, 4, *x.T.shape) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(weight, group=128, symmetric=True, shuffled=False, version=1, bits=4):
    groups = column_groups(weight.shape[1], group, shuffled)
    codes, scales, zeros, values = _integers(weight, groups, symmetric, bits)
    ones = quant_utils.pack_cols(torch.ones_like(zeros.T), bits, *zeros.T.shape)
    return {
        "qweight": quant_utils.gptq_pack(codes.T, bits, *codes.T.shape),
        "qzeros": quant_utils.pack_cols(zeros.T, bits, *zeros.T.shape) - ones * (version == 1),
        "scales": scales.T,
        "g_idx": groups,
        "bias": torch.zeros(len(weight), dtype=torch.float16),
    }, values


@torch.compiler.set_stance("force_eager")
def _compressed(form, tensors, **settings):
    """What the library stores, and what it reads back."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(tensors, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"]


def compressed_integers(weight, group=128, symmetric=True, bits=4):
    groups = column_groups(weight.shape[1], group or weight.shape[1], shuffled=False)
    _, scales, zeros, _ = _integers(weight, groups, symmetric, bits)
    zeros = (zeros - 2 ** (bits - 1)).to(torch.int8)
    tensors = {"weight": weight, "weight_scale": scales.float(), "weight_zero_point": zeros}
    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    stored, values = _compressed(
        "pack-quantized", tensors, num_bits=bits, symmetric=symmetric, **grouping
    )
    return stored | {"weight_scale": scales}, values


def compressed_in_activation_order(weight, group=128):
    """The library's own order, which its newer versions no longer write."""
    groups = column_groups(weight.shape[1], group, shuffled=True)
    order = groups.argsort(stable=True)
    stored, values = compressed_integers(weight[:, order], group, symmetric=False)
    codes = quant_utils.unpack_cols(stored["weight_packed"], 4, *weight.shape)[:, order.argsort()]
    shuffled = {"weight_packed": quant_utils.pack_cols(codes, 4, *codes.shape)}
    return stored | shuffled | {"weight_g_idx": groups}, values[:, order.argsort()]


def compressed_nvfp4(weight):
    divisor = FP8_MAX * FP4_MAX / weight.abs().max()[None]
    scales = (_largest(weight, (1, 16)) / FP4_MAX * divisor).to(FP8).float()
    tensors = {"weight": weight, "weight_scale": scales, "weight_global_scale": divisor}
    stored, rounded = _compressed("nvfp4-pack-quantized", tensors, **_NVFP4)
    parts = stored["weight_packed"], stored["weight_scale"], 1 / divisor[0]
    device = "cuda" if current_platform.is_cuda() else "cpu"  # There it is a Triton kernel.
    values = dequantize_to_dtype(*(x.to(device) for x in parts), torch.float32, swizzle=False).cpu()
    torch.testing.assert_close(values, rounded.float(), rtol=2e-2, atol=0)  # It reads in bfloat16.
    return stored | {"input_global_scale": torch.tensor([FP8_MAX * FP4_MAX / 32])}, values


def modelopt_nvfp4(weight):
    stored, values = compressed_nvfp4(weight)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": 1 / stored["input_global_scale"][0],
    }, values


def compressed_mxfp4(weight):
    scales = 2 ** (_largest(weight, (1, 32)) / FP4_MAX).log2().ceil()
    settings = {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8}
    stored, values = _compressed(
        "mxfp4-pack-quantized", {"weight": weight, "weight_scale": scales}, **settings
    )
    return stored, values.float()


def mxfp4_blocks(stack):
    """For gpt-oss's [experts, inputs, outputs], whose suffixes follow the name without a dot."""
    each = [compressed_mxfp4(weight.T.contiguous())[0] for weight in stack]
    blocks = torch.stack([x["weight_packed"] for x in each]).unflatten(2, (-1, 16))
    scales = torch.stack([x["weight_scale"] for x in each])
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, values


def compressed(form, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"all": group},
        "ignore": UNQUANTISED,
    }


def _with(writer, **options):
    return functools.partial(writer, **options)


_FP8 = {"num_bits": 8, "type": "float"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
_FP4 = {"num_bits": 4, "type": "float"}
_NVFP4 = {**_FP4, "strategy": "tensor_group", "group_size": 16}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head", "*mlp.gate"]}
LAYOUTS = {
    "fp8_block": (fp8_blocks, {
        "quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    }),
    "fp8_tensor": (fp8_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt_fp8": (fp8_tensor, {**_MODELOPT, "quant_algo": "FP8"}),
    "compressed_fp8_block": (_with(fp8_blocks, scale_name="weight_scale"), compressed(
        "float-quantized", {**_FP8, "strategy": "group", "group_size": 128, "dynamic": True},
        **_FP8, strategy="block", block_structure=[128, 128],
    )),
    "compressed_fp8_channel": (fp8_rows, compressed(
        "float-quantized", {**_FP8, "strategy": "token", "dynamic": True},
        **_FP8, strategy="channel",
    )),
    "awq": (awq, {
        "quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm",
        "modules_to_not_convert": ["mlp.gate"],
    }),
    "gptq": (gptq, _GPTQ),
    "gptq_act_order": (_with(gptq, symmetric=False, shuffled=True), {
        **_GPTQ, "sym": False, "desc_act": True,
    }),
    "gptq_v2": (_with(gptq, symmetric=False, version=2, group=32), {
        **_GPTQ, "sym": False, "checkpoint_format": "gptq_v2", "group_size": 32,
    }),
    "compressed_int4": (compressed_integers, compressed("pack-quantized", **_INT4)),
    "compressed_int4_act_order": (compressed_in_activation_order, compressed(
        "pack-quantized", **_INT4, symmetric=False, actorder="group",
    )),
    "compressed_int4_channel": (_with(compressed_integers, group=None, symmetric=False), compressed(
        "pack-quantized", num_bits=4, type="int", strategy="channel", symmetric=False,
    )),
    "compressed_mxfp4": (compressed_mxfp4, compressed(
        "mxfp4-pack-quantized", **_FP4, strategy="group", group_size=32,
    )),
    "compressed_nvfp4": (compressed_nvfp4, compressed(
        "nvfp4-pack-quantized", {**_NVFP4, "dynamic": "local"}, **_NVFP4,
    )),
    "modelopt_nvfp4": (modelopt_nvfp4, {**_MODELOPT, "quant_algo": "NVFP4", "group_size": 16}),
}  # fmt: skip
"""By name: the writer, and the checkpoint's `quantization_config`."""
