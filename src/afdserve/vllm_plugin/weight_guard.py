"""Refuses the methods of vLLM's worker that would read, write or free only some of the weights.

They walk the model's parameters. The experts are not among those: FFN ranks hold them, and on the
portable platform even an unsplit model's matrices belong to our kernels.
"""

import functools
from collections.abc import Callable
from typing import Any

from afdserve.errors import ConfigError, report

Base: Any = object
RESTART = "Restart all ranks with the checkpoint that you want"
READ_FILES = "Use the checkpoint's files instead"
STOP = "Stop the ranks to free their memory"


def refusal(method: str, fix: str) -> ConfigError:
    return ConfigError(
        f"{method} is refused: it would miss weights that afdserve keeps outside vLLM's model, "
        f"such as the experts. {fix}."
    )


def _fail(worker: Any, error: Exception) -> None:
    """vLLM's executor reads the workers' replies in order, and stops at the first failure. It would
    take any reply after that for the answer to its next call, so only the last worker fails."""
    parallel = worker.parallel_config
    own_executor = parallel.distributed_executor_backend == "external_launcher"
    if own_executor or worker.rank == parallel.world_size - 1:
        if isinstance(error, ConfigError):
            report(error)
        raise error


def _refused(method: str, fix: str) -> Callable[..., None]:
    def refuse(worker: Any, *args: Any, **kwargs: Any) -> None:
        _fail(worker, refusal(method, fix))

    return refuse


class WeightGuard(Base):
    """Comes before vLLM's worker among a worker's bases."""

    reload_weights = _refused("reload_weights", RESTART)
    reset_weights = _refused("reset_weights", RESTART)
    init_weight_transfer_engine = _refused("init_weight_transfer_engine", RESTART)
    start_weight_update = _refused("start_weight_update", RESTART)
    start_draft_weight_update = _refused("start_draft_weight_update", RESTART)
    update_weights = _refused("update_weights", RESTART)
    finish_weight_update = _refused("finish_weight_update", RESTART)
    elastic_ep_execute = _refused("elastic_ep_execute", "Restart with the ranks that you want")
    save_sharded_state = _refused("save_sharded_state", READ_FILES)
    save_tensorized_model = _refused("save_tensorized_model", READ_FILES)
    compute_weight_checksums = _refused("compute_weight_checksums", READ_FILES)
    apply_model = _refused("apply_model", READ_FILES)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        if self.lora_config is not None:
            from afdserve.vllm_plugin.compat import lora

            lora.install()
        super().load_model(*args, **kwargs)
        # On the instance, so that a second call does not enter a subclass's method either.
        self.__dict__["load_model"] = functools.partial(_refused("load_model", RESTART), self)

    def add_lora(self, lora_request: Any) -> bool:
        try:
            return bool(super().add_lora(lora_request))
        except Exception as error:  # Every worker reads the same files, and fails alike.
            _fail(self, error)
            return False

    def discard(self, tags: tuple[str, ...]) -> None:
        if set(tags) <= {"kv_cache"}:
            super().discard(tags)
        else:
            _refused("discard", STOP)(self)


class SplitWeightGuard(WeightGuard):
    """For an attention rank. An unsplit CPU worker frees nothing when it is told to sleep."""

    sleep = _refused("sleep", STOP)
