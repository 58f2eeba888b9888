"""Which of vLLM's GPU kernels an FFN rank asks for: one that leaves routing to us, and takes a map
of the experts held."""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.quantised.model_config import stored_scheme

AUTO, TRITON, MARLIN = "auto", "triton", "marlin"


def suitable_backends(model: ModelConfig) -> tuple[str, ...]:
    """In order of preference. Marlin has every quantised format, and needs no FP8 or FP4 unit."""
    scheme = stored_scheme(model)
    if model.quantization is None:
        return (TRITON,)
    if model.quantization == "fp8":
        return TRITON, MARLIN
    if scheme and "fp4" in scheme.kind:  # vLLM's other kernels route, or ignore the map.
        return (MARLIN,)
    return AUTO, MARLIN


def unsuitable(cause: str, backends: tuple[str, ...]) -> ConfigError:
    names = " or ".join(name for name in backends if name != AUTO)
    return ConfigError(f"{cause.rstrip('.')}. An FFN rank needs --moe-backend {names} here.")


def method_for(moe_config: Any, backends: tuple[str, ...], build: Callable[[], Any]) -> Any:
    """The first method that `build` makes with a kernel that this card and layer can use."""
    given, causes = moe_config.moe_backend, []
    # Triton comes last for the layers that a checkpoint left unquantised.
    for backend in (*backends, TRITON) if given == AUTO else (given,):
        moe_config.moe_backend = backend
        try:
            method = build()
        except ValueError as error:
            causes.append(" ".join(str(error).split()))
            continue
        if given == AUTO and backend != TRITON and isinstance(method, UnquantizedFusedMoEMethod):
            continue
        if not method.is_monolithic:
            return method
        causes.append(f"{type(method).__name__} routes inside its kernel")
    raise unsuitable(causes[0], backends)
