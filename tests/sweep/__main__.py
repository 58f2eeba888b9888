"""Compares split with unsplit serving on the CPU, for every MoE architecture.

Architectures that already have a result in the folder are skipped, unless they are named.
"""

import argparse
import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from afdserve.backends.devices import cpu_environment
from afdserve.vllm_plugin.command_lines import plugin_environment
from tests.sweep import table

FORMAT = 1
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",  # A team of threads would not survive a fork.
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help="default: all")
    parser.add_argument("--results", type=Path, default=Path("build/sweep"), metavar="FOLDER")
    parser.add_argument("--write", action="store_true", help="update docs/models.md")
    args = parser.parse_args()

    os.environ.update(plugin_environment(), **ENVIRONMENT)
    os.environ.update(cpu_environment(beside_accelerators=False))
    from tests.sweep import case
    from tests.sweep.architectures import architectures

    known = {architecture.name: architecture for architecture in architectures()}
    if unknown := set(args.names) - set(known):
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(known)}")
    case.import_what_all_cases_need()
    versions = f"vLLM {version('vllm')} and transformers {version('transformers')}"
    stamp, rows = {"version": FORMAT, "versions": versions}, []
    for name in known if args.write else args.names or known:
        folder = args.results.resolve() / name
        file = folder / "result.json"
        row = json.loads(file.read_text()) if file.exists() else {}
        if name in args.names or not stamp.items() <= row.items():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            row = {**stamp, **known[name]._asdict(), **case.run_case(known[name], folder)}
            file.write_text(json.dumps(row))
        print(f"{name}: {row['result']}. {row['why']}", flush=True)
        rows.append(row)
    if args.write:
        table.write(rows)
    return any(row["result"] in ("differs", "fails") for row in rows)


if __name__ == "__main__":
    sys.exit(main())
