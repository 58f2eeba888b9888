"""`afd ffn`: run one FFN rank in this process."""

import contextlib
import os
import signal
import sys
import traceback
from typing import NoReturn

from afdserve.backends.devices import (
    bus_order,
    check_devices,
    cpu_environment,
    cpu_tuning,
    find_accelerators,
    forced_cpu,
    own_card_first,
)
from afdserve.config import ALL_LAYERS, CPU, AfdConfig, Device, Endpoint
from afdserve.errors import AfdError, ConfigError, report
from afdserve.exchange.control.messages import NO_LAYERS
from afdserve.launch.checkpoint import Checkpoint, read_checkpoint
from afdserve.launch.checks import check_experts, check_servable
from afdserve.logs import log
from afdserve.monitor.health import serve_health
from afdserve.monitor.status import merge
from afdserve.vllm_plugin.command_lines import plugin_environment
from afdserve.vllm_plugin.compat import check_version, importing_vllm


def run_ffn_rank(
    config: AfdConfig, rank: int, device: Device | None, http_port: int | None, arguments: list[str]
) -> NoReturn:
    """`arguments` are the model and vLLM's flags."""
    if rank >= len(config.endpoints()):
        raise ConfigError(
            f"--rank {rank} is beyond the {len(config.endpoints())} FFN ranks. Ranks count from "
            "0, and there are --ffn times --ffn-replicas of them."
        )
    for note in config.notes:
        log.warning(note)
    found = find_accelerators()
    if device is None:
        device = rank % found.count if found.count else CPU
    check_devices([device], found)
    model, *flags = arguments
    checkpoint = read_checkpoint(model, flags)
    loading = [] if config.resident_layers == ALL_LAYERS else [device]
    check_servable(checkpoint, config.shards(), loading, flags)
    check_experts(checkpoint, config, flags)
    check_version()
    os.environ.update(plugin_environment(), **bus_order())
    # Both roles are often given one environment, and an FFN rank has no model runner to choose.
    os.environ.pop("VLLM_USE_V2_MODEL_RUNNER", None)
    if device == CPU:
        if not forced_cpu():
            os.environ.update(cpu_environment(beside_accelerators=found.count > 0))
        os.environ.update(cpu_tuning())
    elif environment := own_card_first(int(device), found):
        log.info("FFN rank %d is on GPU %s, which its log calls cuda:0", rank, device)
        os.environ.update(environment)
        device = 0
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    # Leave without the interpreter's shutdown, which a communicator with no peer can block.
    status = 1
    try:
        _serve(config, rank, device, http_port, arguments, checkpoint)
        status = 0
    except AfdError as error:
        status = report(error)
    except SystemExit as ending:
        status = report(AfdError(ending.code)) if isinstance(ending.code, str) else ending.code or 0
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


@importing_vllm()
def _serve(
    config: AfdConfig,
    rank: int,
    device: Device,
    http_port: int | None,
    arguments: list[str],
    checkpoint: Checkpoint,
) -> None:
    # torch and vLLM read the environment as they are imported, and vLLM takes seconds: listen
    # first, so that a port in use is known at once and callers see "starting".
    import torch

    from afdserve.backends.cpu import host
    from afdserve.exchange.transports.network.nixl_agent import check_interface
    from afdserve.ffn.executor import EagerExecutor, Executor
    from afdserve.ffn.rank import FfnRank

    check_interface(config.connector_extra_config.network_interface)
    server = FfnRank(config, rank)
    if http_port is not None:
        endpoint = Endpoint(config.bind_endpoint(rank).host, http_port)
        serve_health(endpoint, "--http-port", lambda: merge([server.report()]))

    def serve(executor: Executor, opened: torch.device) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: server.stop())
        server.serve(executor, opened)

    if config.resident_layers == ALL_LAYERS:
        server.identify(NO_LAYERS)
        return serve(EagerExecutor([], range(NO_LAYERS.experts), host().device), host().device)

    checkpoint.fetch()

    from afdserve.vllm_plugin.devices import support_for
    from afdserve.vllm_plugin.ffn.engine import ffn_config, ffn_executor

    vllm_config = ffn_config(arguments, server.shards)
    opened = support_for().open(device)
    with ffn_executor(vllm_config, server, opened) as executor:
        serve(executor, opened)
