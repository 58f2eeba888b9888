"""Which quantised checkpoints a CPU loads, decided from their configs alone."""

import subprocess
import sys

import pytest

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.quantised.scheme import FORMATS, scheme_of


def compressed(form, *kinds, **more):
    groups = {str(kind): {"weights": {"type": kind[0], "num_bits": kind[1]}} for kind in kinds}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, "fp8"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, "awq"),
        ({"quant_method": "awq_marlin", "w_bit": 4}, "awq"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}, "gptq"),
        ({"quant_method": "gpt_oss_mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        ({"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "NVFP4"}}, "modelopt"),
        (compressed("mixed-precision", ("int", 4), ("int", 8)), "compressed-tensors"),
        (compressed("float-quantized", ("float", 8), transform_config={}), "compressed-tensors"),
    ],
)
def test_a_supported_method_has_one_name_wherever_the_config_holds_it(settings, method):
    nested = {"text_config": {"quantization_config": settings}}
    for config in ({"quantization_config": settings}, {"compression_config": settings}, nested):
        scheme = scheme_of(config)
        scheme.check()
        assert scheme.method == method


def test_modelopts_own_file_counts_and_no_settings_mean_no_quantisation():
    assert scheme_of({}, {"quantization": {"quant_algo": "FP8"}}).method == "modelopt"
    assert scheme_of({"quantization_config": None, "text_config": None}) is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gguf"}, "gguf"),
        ("bitsandbytes", "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "an unnamed method"),
        ({"quant_method": "gptq", "bits": 3}, "3-bit gptq"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv layout"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 e5m2"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, "ModelOpt W4A8_AWQ"),
        (compressed("int-quantized", ("int", 8)), "int8"),
        (compressed("marlin-24", ("int", 4)), "marlin-24"),
        (compressed("pack-quantized", ("int", 4), transform_config={"a": 1}), "transforms"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_format_and_those_that_work(settings, named):
    with pytest.raises(ConfigError, match=named) as refusal:
        scheme_of({"quantization_config": settings}).check()
    assert FORMATS in str(refusal.value) and "\n" not in str(refusal.value)


def test_malformed_settings_are_named():
    settings = {"quant_method": "compressed-tensors", "config_groups": ["int4"]}
    with pytest.raises(ConfigError, match="quantization_config is malformed"):
        scheme_of({"quantization_config": settings}).check()


def test_deciding_imports_neither_torch_nor_vllm():
    program = (
        f"import sys, {scheme_of.__module__}; assert not {{'torch', 'vllm'}} & {{*sys.modules}}"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
