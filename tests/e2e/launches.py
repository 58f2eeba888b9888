"""The `vllm serve` command lines and environments of a plan."""

import json
import os
import shlex

from afdserve.backends.devices import VISIBLE_DEVICES, cpu_environment, nccl_on_one_card
from afdserve.config import CPU, DEFAULT_HOST, parse_config
from afdserve.launch.deployment import Launch
from afdserve.vllm_plugin.command_lines import VLLM, additional_config, plugin_environment
from afdserve.vllm_plugin.compat import same_runner_environment

MAX_SEQS = 16
GRAPH = json.dumps({"cudagraph_mode": "FULL_DECODE_ONLY"})
DBO_THRESHOLDS = (2, 32)
"""Decode and prefill tokens: low, so that a few concurrent requests are split."""
UNREACHABLE_THRESHOLDS = (1_000_000, 1_000_000)
SHUTDOWN_S = 20
"""By default vLLM kills its engines at once, which would hide one that cannot stop."""


def _environment(plan):
    env = {
        "VLLM_PLUGINS": plugin_environment()["VLLM_PLUGINS"],
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": DEFAULT_HOST,
    }
    if plan.settings.backend == CPU:
        env |= cpu_environment(beside_accelerators=False)
    return env


def engine_flags(plan, *, graph, shared):
    """`shared` leaves most of the device's memory to others."""
    backend = plan.settings.backend
    flags = ["--dtype", plan.dtype, "--max-model-len", "4096" if plan.full else "1024"]
    flags += ["--max-num-seqs", str(MAX_SEQS), "--shutdown-timeout", str(SHUTDOWN_S)]
    flags += ["--compilation-config", GRAPH] if graph else ["--enforce-eager"]
    if shared or not plan.full:
        flags += ["--kv-cache-memory-bytes", str((4 if plan.full else 1) << 30)]
    if shared or not plan.full or backend == CPU:
        flags += ["--gpu-memory-utilization", "0.02"]
    return [*flags, *plan.suite.flags, *plan.suite.backend_flags.get(backend, ())]


def _serve(plan, model, port, flags):
    address = ["--host", DEFAULT_HOST, "--port", str(port)]
    return [*VLLM, "serve", str(model), *address, *flags, *plan.overrides.vllm_flags]


def baseline_launch(plan, model, ports):
    env = {**_environment(plan), **same_runner_environment()}
    flags = engine_flags(plan, graph=True, shared=False)
    if variable := VISIBLE_DEVICES.get(plan.settings.backend):
        visible = [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]
        physical = dict(enumerate(visible))
        env[variable] = ",".join(physical.get(i, str(i)) for i in plan.baseline_devices)
        flags += ["--tensor-parallel-size", str(len(plan.baseline_devices))]
    return Launch("baseline", _serve(plan, model, ports.api, flags), env)


def afd_settings(plan, ports):
    """`additional_config["afd"]` of both roles, less the role."""
    scenario = plan.scenario
    settings = {
        "connector": scenario.connector,
        "host": DEFAULT_HOST,
        "port": ports.afd,
        "num_attention_ranks": scenario.topology.attention,
        "num_ffn_ranks": scenario.topology.ffn,
        "attention_devices": list(plan.attention_devices),
        "ffn_devices": list(plan.ffn_devices),
        "resident_experts": scenario.resident_experts,
        "afd_process_group_timeout_s": plan.timeout_s,
    }
    if scenario.async_mode:
        settings |= {"async": True, "compute_gate_on_attention": True}
    return settings


def afd_launches(plan, model, ports):
    """Both roles, in the order in which they start."""
    settings = afd_settings(plan, ports)
    flags = engine_flags(plan, graph=plan.scenario.graph, shared=plan.shares_a_card)
    if plan.scenario.dbo:
        planted = plan.overrides.plant == "never-split"
        decode, prefill = UNREACHABLE_THRESHOLDS if planted else DBO_THRESHOLDS
        flags += ["--enable-dbo", "--dbo-decode-token-threshold", str(decode)]
        flags += ["--dbo-prefill-token-threshold", str(prefill)]
    nccl_shares = (
        plan.settings.backend == "gpu"
        and plan.shares_a_card
        and parse_config(settings).connector == "collective"
    )

    def launch(role, port, own_flags):
        env = _environment(plan)
        if nccl_shares:
            env |= nccl_on_one_card(role)
        configured = additional_config({}, {"role": role, **settings})
        return Launch(role, _serve(plan, model, port, [*flags, *own_flags, *configured]), env)

    parallel = ["--data-parallel-size", str(plan.engines), "--api-server-count", "1"]
    parallel += ["--tensor-parallel-size", str(plan.tensor_parallel_size)]
    attention, ffn = launch("attention", ports.api, parallel), launch("ffn", ports.ffn_health, [])
    return [attention, ffn] if plan.scenario.attention_first else [ffn, attention]


def shell_line(launch):
    assignments = [f"{name}={shlex.quote(value)}" for name, value in launch.env.items()]
    return " ".join([*assignments, shlex.join(launch.command)])
