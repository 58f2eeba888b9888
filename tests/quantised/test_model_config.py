"""The CPU keeps a checkpoint's quantisation from vLLM, and still tells a GPU's rank the same."""

from types import SimpleNamespace

import pytest

from afdserve.errors import ConfigError
from afdserve.vllm_plugin import model_info
from afdserve.vllm_plugin.quantised import model_config
from tests.quantised.layers import moe_config
from tests.quantised.writers import LAYOUTS


def config(settings, flag=None, load_format="dummy"):
    text = SimpleNamespace(quantization_config=settings)
    model = SimpleNamespace(
        hf_config=SimpleNamespace(text_config=text),
        model_arch_config=SimpleNamespace(quantization_config=settings),
        quantization=flag,
        dtype="bfloat16",
    )
    return SimpleNamespace(model_config=model, load_config=SimpleNamespace(load_format=load_format))


def on_cpu(vllm_config):
    model_config._hide(lambda model: None, vllm_config.model_config)
    return vllm_config


@pytest.mark.parametrize(
    ("layout", "renamed"),
    [("awq", "awq_marlin"), ("gptq", "auto_gptq"), ("modelopt_nvfp4", "modelopt_fp4")],
)
def test_a_cpu_rank_and_a_gpu_rank_have_one_identity(layout, renamed):
    settings = LAYOUTS[layout][1]
    cpu, gpu = on_cpu(config(settings)), config(settings | {"quant_method": renamed}, renamed)
    assert cpu.model_config.quantization is None and not vars(
        cpu.model_config.hf_config.text_config
    )
    layers = [SimpleNamespace(layer_name="experts", moe_config=moe_config(4, 64, 64, None))]
    identity = model_info.identify(cpu, layers)
    assert identity == model_info.identify(gpu, layers)
    assert identity.quantization == settings["quant_method"]


def test_the_cpu_refuses_what_it_cannot_load():
    with pytest.raises(ConfigError, match="Weights stored as bitsandbytes"):
        on_cpu(config({"quant_method": "bitsandbytes"}))
    with pytest.raises(ConfigError, match="cannot quantise a model to fp8 while loading"):
        on_cpu(config(None, flag="fp8"))
    with pytest.raises(ConfigError, match="--load-format tensorizer cannot load a quantised"):
        model_config.check_load_format(on_cpu(config(LAYOUTS["awq"][1], load_format="tensorizer")))
