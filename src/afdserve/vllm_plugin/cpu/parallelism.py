"""The kinds of parallelism that the portable platform refuses to an unsplit server."""

from types import SimpleNamespace
from typing import Any

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import moved

GATHERING_BACKENDS = ("auto", "allgather_reducescatter", "naive")


def refuse_missing_parallelism(args: Any) -> None:
    """Check `EngineArgs` before vLLM does, which would answer some of these with a traceback."""
    both = SimpleNamespace(compilation_config=args.compilation_config, parallel_config=args)
    sequence = moved.sequence_parallelism(both)
    data_and_tensor = args.data_parallel_size > 1 and args.tensor_parallel_size > 1
    missing = {
        "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": args.prefill_context_parallel_size > 1,
        "--decode-context-parallel-size": args.decode_context_parallel_size > 1,
        "--enable-eplb": args.enable_eplb,
        "--enable-elastic-ep": args.enable_elastic_ep,
        "--enable-dbo without AFD": args.enable_dbo,
        "--ubatch-size": args.ubatch_size > 1,
        f"--all2all-backend {args.all2all_backend}": args.all2all_backend not in GATHERING_BACKENDS,
        f"sequence parallelism ({sequence})": sequence,
        # vLLM makes sequence parallelism of these three.
        "--enable-expert-parallel beside both data and tensor parallelism": data_and_tensor
        and args.enable_expert_parallel,
    }
    for setting, wanted in missing.items():
        if wanted:
            raise ConfigError(f"The portable CPU platform has no {setting}. Drop it, or use GPUs.")
