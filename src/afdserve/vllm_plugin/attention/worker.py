"""The attention rank's worker: the platform's own worker class, with the seam and the exchange.

`configure` names a worker `<this module>.<the platform's class, with colons for dots>`, and the
module makes that subclass when vLLM asks for it.
"""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any

import msgspec
from torch import nn
from vllm.distributed import get_tp_group
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.outputs import AsyncModelRunnerOutput

from afdserve.attention.exchange import Exchange
from afdserve.backends.cpu import host
from afdserve.config import ALL_LAYERS
from afdserve.errors import AfdError, ConfigError, ExchangeError, report
from afdserve.exchange.control.messages import NO_LAYERS
from afdserve.exchange.transports.network.nixl_agent import check_interface
from afdserve.logs import log
from afdserve.vllm_plugin.attention.memory import keep_experts
from afdserve.vllm_plugin.attention.micro_batches import MicroBatchSwitch
from afdserve.vllm_plugin.choices.combinations import draft_has_experts
from afdserve.vllm_plugin.compat import data_parallel, moved
from afdserve.vllm_plugin.compat.construction import on_construction
from afdserve.vllm_plugin.configure import settings_of
from afdserve.vllm_plugin.devices import support_for
from afdserve.vllm_plugin.model_info import (
    expert_layers,
    has_experts,
    identify,
    resident_layers,
    served_draft,
)
from afdserve.vllm_plugin.seam import RemoteExperts, Seam, replace_routed_experts
from afdserve.vllm_plugin.weight_errors import name_faulty_weights
from afdserve.vllm_plugin.weight_guard import SplitWeightGuard

Base: Any = object


def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    return _worker_class(name.replace(":", "."))


@functools.cache
def _worker_class(base_name: str) -> type:
    base = resolve_obj_by_qualname(base_name)
    return type(f"Afd{base.__name__}", (AttentionWorker, SplitWeightGuard, base), {})


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    """vLLM buries a worker's exception in tracebacks, so say it on a line of its own first."""
    try:
        yield
    except AfdError as error:
        report(error)
        raise


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """At start-up no client needs the exception, so a process of vLLM's ends on that line alone."""
    try:
        yield
    except AfdError as error:
        status = report(error)
        if multiprocessing.parent_process() is None:
            raise
        raise SystemExit(status) from None


def _exit_now(reason: str) -> None:
    os._exit(report(ExchangeError(reason)))


class CheckedOutput(AsyncModelRunnerOutput):
    """Tokens that are released only if every answer behind them was whole."""

    def __init__(self, output: AsyncModelRunnerOutput, exchange: Exchange) -> None:
        self._output, self._exchange = output, exchange

    def get_output(self) -> Any:
        output = self._output.get_output()
        with _reported():
            self._exchange.check()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


class AttentionWorker(Base):
    afd_seam: Seam | None = None

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        data_parallel.restore(vllm_config.model_config)
        config = settings_of(vllm_config)
        tenant = config.tenant or vllm_config.model_config.served_model_name
        self.afd_config = msgspec.structs.replace(config, tenant=tenant)
        self.afd_layers: list[RemoteExperts] = []
        self.afd_resident_picks: int | None = None
        """Of a token, in resident layers. None until the model is built."""
        super().__init__(vllm_config, *args, **kwargs)
        resident = self.afd_config.resident_layers or 0
        replace_routed_experts(RemoteExperts, vllm_config.model_config, resident)

    def init_device(self) -> None:
        support_for().before_init_device(self)
        super().init_device()

    def _afd_inspect(self, model: nn.Module) -> None:
        """Called for the model, and then for its draft model if it has one."""
        draft = served_draft(self.vllm_config)
        if self.afd_resident_picks is None:
            self.afd_resident_picks = sum(layer.top_k for layer in resident_layers(model))
        elif not has_experts(model):
            return
        elif not draft:
            raise draft_has_experts()
        self.afd_layers += expert_layers(model, RemoteExperts)
        support_for().prepare_model(model, self)
        if not draft:
            self._afd_dial()

    def _afd_dial(self) -> Seam:
        """Call once all expert layers are known."""
        config, parallel, layers = self.afd_config, self.parallel_config, self.afd_layers
        check_interface(config.connector_extra_config.network_interface)
        if config.resident_layers == ALL_LAYERS:
            identity, device = NO_LAYERS, host().device
        else:
            identity, device = identify(self.vllm_config, layers), self.device
        exchange = Exchange(
            config,
            identity,
            parallel.data_parallel_index * parallel.tensor_parallel_size + self.rank,
            device,
            lane_count=2 if config.enable_dbo else 1,
            max_tokens=self.scheduler_config.max_num_batched_tokens,
        )
        if parallel.tensor_parallel_size > 1 and not exchange.rings:
            # Released without an answer, this rank would feed an all-reduce whose other ranks
            # know nothing of the failure.
            exchange.before_release = _exit_now
        self.afd_seam = Seam(exchange, MicroBatchSwitch())
        for index, layer in enumerate(layers):
            layer.seam, layer.index = self.afd_seam, index
        return self.afd_seam

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        name_faulty_weights()
        with _starting():
            with on_construction(self._afd_inspect):
                super().load_model(*args, **kwargs)
            if self.afd_resident_picks is None:
                raise ConfigError(
                    f"--load-format {self.load_config.load_format} builds the model in its own "
                    "way, which AFD cannot check. Use the default format."
                )
            seam = self.afd_seam or self._afd_dial()
            exchange = seam.exchange
            exchange.connect()
            if self.afd_layers:
                moved.runner_additions().extend(self.model_runner, seam)
        weights = sum(p.nbytes for p in self.model_runner.get_model().parameters())
        log.info(
            "Attention rank %d holds %.2f GiB of weights", exchange.caller.rank, weights / 2**30
        )
        exchange.warm_up()

    def determine_available_memory(self) -> int:
        assert self.afd_seam is not None
        if self.afd_layers:
            support_for().size_kv_cache(self)
        with self.afd_seam.dummy_run():
            for_kv = int(super().determine_available_memory())
        exchange, group = self.afd_seam.exchange, get_tp_group()
        # One rank decides for all, since they may have met different replicas.
        if group.broadcast_object(exchange.may_keep_experts):
            if group.world_size <= exchange.identity.experts:
                exchange.own_slice(group.rank_in_group, group.world_size)
                self.afd_seam.slices_experts = True
            with _starting():
                for_kv = keep_experts(self, exchange, for_kv)
                exchange.warm_up()
        return for_kv

    def compile_or_warm_up_model(self) -> Any:
        assert self.afd_seam is not None
        with self.afd_seam.dummy_run():
            result = super().compile_or_warm_up_model()
        self.afd_seam.exchange.ready = True
        return result

    def _afd_checked(self, output: Any) -> Any:
        assert self.afd_seam is not None
        if isinstance(output, AsyncModelRunnerOutput):
            return CheckedOutput(output, self.afd_seam.exchange)
        self.afd_seam.exchange.check()
        return output

    def _afd_count(self, tokens: int) -> None:
        assert self.afd_seam is not None and self.afd_resident_picks is not None
        exchange = self.afd_seam.exchange
        if tokens and exchange.ready:
            exchange.counters.steps += not self.afd_layers  # Else the runner counts them.
            # Tensor-parallel ranks compute these picks together.
            exchange.layer_picks += tokens * self.afd_resident_picks * (self.rank == 0)

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._afd_count(scheduler_output.total_num_scheduled_tokens)
        with _reported():
            return self._afd_checked(super().execute_model(scheduler_output, *args, **kwargs))

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with _reported():
            return self._afd_checked(super().sample_tokens(*args, **kwargs))

    def shutdown(self) -> None:
        if self.afd_seam is not None:
            self.afd_seam.exchange.close()
        super().shutdown()
