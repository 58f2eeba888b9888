"""`afd status`."""

import argparse
import json
import time

from afdserve.cli.settings import add_settings, read_settings
from afdserve.config import parse_config

HELP = "show the ranks; exit 0 if every shard is served"
EPILOG = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run, passes_flags=False, additional_config="{}", ffn=None)
    add_settings(parser, "--ffn-endpoints", "--afd-host", "--afd-port")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of tables")
    form.add_argument("--watch", action="store_true", help="redraw every second, until Ctrl-C")


def run(args: argparse.Namespace, flags: list[str]) -> int:
    from afdserve.monitor.status import read_status
    from afdserve.monitor.status_table import WINDOW_S, print_status, watch_status

    config = parse_config(read_settings(args)[0])
    if args.watch:
        watch_status(lambda: read_status(config))
    status = earlier = read_status(config)
    if args.json:
        print(json.dumps(status.as_json(), indent=2))
    else:
        if any(entry["requests"] for entry in status.of("ffn")):
            time.sleep(WINDOW_S)
            status = read_status(config)
        print_status(status, earlier)
    return 1 if status.unserved_shards else 0
