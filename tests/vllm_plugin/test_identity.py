"""What real models give as their identity."""

from types import SimpleNamespace

import pytest
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import default_loader

from afdserve.errors import ConfigError
from afdserve.vllm_plugin import model_info


def settings(*layers, quantisation=None):
    scheme = quantisation and SimpleNamespace(settings=quantisation)
    moe = SimpleNamespace(has_bias=False, activation=SimpleNamespace(value="silu"))
    built = [SimpleNamespace(moe_config=moe, **layer) for layer in layers or [{}]]
    return dict(model_info._settings(scheme, built))


def test_settings_are_those_of_every_layer_in_order():
    assert settings({"swiglu_limit": 7}, {"swiglu_limit": 7.0}) == {
        "activation": "silu",
        "swiglu_limit": "7",
    }
    assert settings({"swiglu_limit": 7}, {}) != settings({}, {"swiglu_limit": 7})


def test_of_a_quantisation_only_its_arithmetic_counts():
    def scheme(inputs=None, **rest):
        group = {"targets": ["Linear"], "weights": {"num_bits": 8}, "input_activations": inputs}
        return settings(quantisation={"config_groups": {"any": group}, **rest})

    assert scheme() == scheme(ignore=["re:.*attn.*"], kv_cache_scheme={"num_bits": 4})
    assert scheme({"num_bits": 8}) == {**scheme(), "input_activations.num_bits": "8"}


@pytest.mark.parametrize("format", ["runai_streamer", "safetensors", "sharded_state"])
def test_a_hub_name_gives_its_files_whatever_loads_them(format, tmp_path, monkeypatch):
    monkeypatch.setattr(default_loader, "download_weights_from_hf", lambda *_, **__: str(tmp_path))
    monkeypatch.setattr(
        default_loader, "download_safetensors_index_file_from_hf", lambda *_, **__: 0
    )
    asked = LoadConfig(load_format=format), SimpleNamespace(model="some/name", revision=None)
    with pytest.raises(ConfigError, match=f"--load-format {format} finds no"):
        model_info._files(*asked)
    (path := tmp_path / "model.safetensors").touch()
    assert model_info._files(*asked) == [path]


def test_a_group_for_attention_does_not_count_since_a_gpu_drops_it():
    linear = {"targets": ["Linear"], "input_activations": {"strategy": "token"}}
    attention = {"targets": ["LlamaAttention"], "input_activations": {"strategy": "attn_head"}}
    both = settings(quantisation={"config_groups": {"one": linear, "other": attention}})
    assert both == settings(quantisation={"config_groups": {"one": linear}})
