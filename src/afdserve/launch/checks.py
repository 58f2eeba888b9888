"""What config.json shows cannot work. `afd serve`, `afd ffn` and `afd doctor` all ask here."""

from collections.abc import Collection

from afdserve.config import CPU, Device
from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import Checkpoint
from afdserve.launch.model_config import expert_count, is_dense
from afdserve.vllm_plugin.quantised.scheme import scheme_of, unsupported


def check_servable(checkpoint: Checkpoint, shards: int, devices: Collection[Device]) -> None:
    """`devices` are those of this host's ranks."""
    if is_dense(checkpoint.config):
        raise ConfigError(
            f"{checkpoint.model} is a dense model: its config.json names no experts to split off. "
            "Serve it with plain vLLM."
        )
    if shards > (experts := expert_count(checkpoint.config) or shards):
        raise ConfigError(
            f"--ffn {shards} is more than the model's {experts} experts, so a shard would hold "
            "nothing. Lower it, or add copies with --ffn-replicas."
        )
    if CPU in devices:
        if checkpoint.is_gguf:
            raise unsupported("GGUF")
        if scheme := scheme_of(checkpoint.config, checkpoint.quant_config):
            scheme.check()
