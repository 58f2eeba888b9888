"""The command's output, into a pipe that nobody reads and in a locale that has only ASCII."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from afdserve.ports import free_ports
from afdserve.vllm_plugin.command_lines import AFD

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
RELAY = r"""
import os, sys
from afdserve import cli
from afdserve.cli.config_file import expand_config
from afdserve.launch.supervisor import Supervisor

def run(arguments):
    with Supervisor() as supervisor:
        words = expand_config(["--config", "f.yaml"])
        command = [sys.executable, "-Sc", "import sys; print(*sys.argv[1:])", *words]
        child = supervisor.start("", command, os.environ, print)
        child.process.wait()
        child._reader.join()
    return child.process.returncode

cli._run = run
sys.exit(cli.main())
"""


@pytest.mark.parametrize(
    ("line", "unbuffered"), [("--help", ""), ("doctor --json --port {0} --afd-port {0}", "1")]
)
def test_a_closed_pipe_ends_quietly(line, unbuffered):
    line = line.format(free_ports())
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as closed:
        env = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run([*AFD, *line.split()], stdout=closed, stderr=subprocess.PIPE, env=env)
    assert (done.returncode, done.stderr) == (141, b"")


def test_in_an_ascii_locale_a_rank_may_print_anything_and_no_line_is_lost():
    Path("f.yaml").write_text("model: \u2588 x", "utf-8")
    done = subprocess.run(
        [sys.executable, "-c", RELAY], capture_output=True, env=os.environ | ASCII
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"\\u2588 x\n", b"")
