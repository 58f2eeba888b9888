"""The vLLM plugin `afd`, and the only package that imports vLLM.

vLLM calls these two entry points in each of its processes, so they import as little as they can.
"""

import os


def register() -> None:
    """Install the hooks that look for `additional_config["afd"]`, and pass through without it."""
    from afdserve.vllm_plugin.command_lines import SEEDED_SWITCH
    from afdserve.vllm_plugin.compat import engine_args, importing_vllm, serve_command

    with importing_vllm():
        engine_args.install()
        serve_command.install()
        if os.environ.get(SEEDED_SWITCH):
            import afdserve.vllm_plugin.seeded  # noqa: F401


def choose_platform() -> str | None:
    """The portable CPU platform, if vLLM would otherwise have none or the CPU was asked for."""
    from importlib.metadata import entry_points

    from vllm import envs, platforms

    from afdserve.backends.devices import forced_cpu
    from afdserve.errors import ConfigError, report

    try:
        forced = forced_cpu()
    except ConfigError as error:  # vLLM would swallow it, and choose another platform.
        raise SystemExit(report(error)) from None
    others = dict(platforms.builtin_platform_plugins)
    for entry in entry_points(group="vllm.platform_plugins"):
        if entry.name != "afd" and (envs.VLLM_PLUGINS is None or entry.name in envs.VLLM_PLUGINS):
            others[entry.name] = lambda entry=entry: entry.load()()
    if forced:
        others = {"cpu": others["cpu"]}
    for detect in others.values():
        try:
            if detect() is not None:
                return None
        except Exception:  # vLLM also reads an exception as "not this platform".
            continue
    return "afdserve.vllm_plugin.cpu.platform.PortableCpuPlatform"
