"""What cannot work on Ascend, for the launcher and the attention server alike."""

import os

from afdserve.backends.devices import accelerators_among
from afdserve.config import AfdConfig
from afdserve.errors import ConfigError
from afdserve.vllm_plugin.choices.fields import Fields, chosen

UNSUPPORTED_SETTINGS = {
    "enable_flashcomm1": "it is sequence parallelism",
    "mix_placement": "shared experts stay on the attention side",
    "eplb_config.dynamic_eplb": "FFN ranks hold fixed shards",
    "eplb_config.expert_map_path": "FFN ranks hold fixed shards",
    "finegrained_tp_config": "it ties data-parallel ranks together",
    "xlite_graph_config.enabled": "it runs the model without vLLM's layers",
}
"""Keys of --additional-config that vllm-ascend reads."""


def refuse_on_ascend(given: Fields, config: AfdConfig) -> None:
    for path, reason in UNSUPPORTED_SETTINGS.items():
        value = chosen(given, f"additional_config.{path}")
        if any(value.values()) if isinstance(value, dict) else value:
            raise ConfigError(
                f"{path} cannot work with AFD: {reason}. Drop it from --additional-config."
            )
    if os.environ.get("VLLM_ASCEND_ENABLE_FLASHCOMM1", "0") != "0":
        raise ConfigError(
            "Sequence parallelism does not work with AFD. Unset VLLM_ASCEND_ENABLE_FLASHCOMM1."
        )
    if chosen(given, "enable_return_routed_experts"):
        raise ConfigError(
            "--enable-return-routed-experts does not work with AFD on Ascend. Drop the flag."
        )
    if config.resident_layers:
        raise ConfigError("--resident-layers does not work on Ascend. Drop the flag.")
    npus = accelerators_among([*config.attention_devices, *config.ffn_devices])
    if shared := [device for device in npus if npus.count(device) > 1]:
        raise ConfigError(
            f"Two ranks are on NPU {shared[0]}, and HCCL needs one for each. Give them different "
            "devices, or use --ffn-devices cpu."
        )


def refuse_quantised(method: str | None) -> None:
    if method:
        raise ConfigError(
            f"AFD on Ascend has no kernel for experts quantised with {method}. Use an "
            "unquantised checkpoint."
        )
