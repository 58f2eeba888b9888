"""Where `afd serve` would put the experts on one GPU, if it is given no layout."""

from dataclasses import replace

from afdserve.backends.devices import Accelerators
from afdserve.config import ALL_LAYERS, parse_config
from afdserve.doctor.findings import Finding, Needs
from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import Checkpoint
from afdserve.launch.deployment import LaunchOptions


def on_one_gpu(needs: Needs, checkpoint: Checkpoint) -> tuple[Needs, Finding]:
    """`needs` has the experts in host memory."""
    from afdserve.plan.memory import divide_memory

    flags = ["--dtype", needs.dtype]
    options = LaunchOptions(checkpoint.model, {}, vllm_flags=flags, checkpoint=checkpoint)
    try:
        config = parse_config(divide_memory(options, Accelerators(needs.backend, 1)).settings)
    except ConfigError as error:
        return replace(needs, is_sized=True), Finding("layout", "problem", str(error))
    layers = config.resident_layers
    if not config.ffn_devices:
        needs, text = replace(needs, ffn=needs.attention), "both roles will share the GPU"
    elif layers == ALL_LAYERS:
        needs, text = replace(needs, ffn=(), is_sized=True), "all on the GPU"
    else:
        needs = replace(needs, is_sized=bool(layers))
        text = "experts in host memory" + f", but for {layers} layers on the GPU" * bool(layers)
    return needs, Finding("layout", "ok", text)
