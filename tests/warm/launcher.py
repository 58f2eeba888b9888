"""Runs a Python command in this process, and forks what it starts from warm processes.

python -m tests.warm.launcher {-m MODULE | -c CODE} [ARGUMENT ...]
"""

import os
import runpy
import subprocess
import sys

from tests.warm.client import ROOT, ForkingPopen
from tests.warm.programs import preload_for


def run(option, program, *arguments):
    def execv(path, command, real=os.execv):
        """A real exec, after which children are still forked."""
        if preload_for(list(command), os.environ) and os.getcwd() == str(ROOT):
            command = [path, "-m", "tests.warm.launcher", *command[1:]]
        real(path, command)

    subprocess.Popen, os.execv = ForkingPopen, execv
    sys.argv = [option, *arguments]
    if option == "-m":
        sys.modules.pop(program, None)
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    run(*sys.argv[1:])
