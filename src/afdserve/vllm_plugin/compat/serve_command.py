"""Lets `vllm serve` start FFN ranks, and end with one line when AFD refuses its settings.

An FFN rank has no scheduler, KV cache or API, so the command is replaced by `afd serve`.
"""

import argparse
import os
import sys
from collections.abc import Callable

from afdserve.config import from_additional_config
from afdserve.errors import AfdError, report
from afdserve.vllm_plugin.choices import refuse_choices, warn_of_choices
from afdserve.vllm_plugin.compat import wrap


def _serve(original: Callable[[argparse.Namespace], None], args: argparse.Namespace) -> None:
    config = None
    try:
        config = from_additional_config(args.additional_config)
        if config is not None:
            refuse_choices(vars(args), runs_engine=config.role != "ffn")
        if config is not None and config.role == "ffn":
            from afdserve.vllm_plugin.command_lines import ffn_host_command

            command = ffn_host_command(args, config, sys.argv[sys.argv.index("serve") + 1 :])
            sys.stdout.flush()
            os.execv(command[0], command)
        if config is not None:
            warn_of_choices(vars(args))  # The server's own flags never reach an engine.
        original(args)
    except AfdError as error:
        raise SystemExit(report(error)) from None
    except RuntimeError as error:
        if config is None or not str(error).startswith("Engine core initialization failed"):
            raise
        raise SystemExit(str(error)) from None  # The engine has said why; this traceback cannot.


def install() -> None:
    # vLLM's command line imports this module before it loads plugins; nothing else needs it.
    if (module := sys.modules.get("vllm.entrypoints.cli.serve")) is not None:
        wrap(module.ServeSubcommand, "cmd", _serve, static=True)
