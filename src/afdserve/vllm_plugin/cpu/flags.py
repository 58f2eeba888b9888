"""Flags that need a GPU, which vLLM would find out only in a worker."""

from typing import Any

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.choices.passed import STRAIGHT_TO_GPU


def refuse_gpu_flags(args: Any) -> None:
    wanted = {
        f"--load-format {args.load_format}": args.load_format in STRAIGHT_TO_GPU,
        "--kv-offloading-size": args.kv_offloading_size,
        "--offload-group-size": args.offload_group_size,
        "--use-replayssm": getattr(args, "use_replayssm", False),
    }
    for flag, given in wanted.items():
        if given:
            raise ConfigError(f"{flag} needs a GPU, and this server runs on the CPU. Drop it.")
