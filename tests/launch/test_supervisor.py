import os
import signal
import subprocess
import sys

import psutil
import pytest

from afdserve.launch.supervisor import StopRequest, Supervisor
from tests.toy import eventually

SLEEP = "print('up'); import time; time.sleep(120)"
STUBBORN = f"import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); {SLEEP}"


def spawning(script, **options):
    start = f"subprocess.Popen([sys.executable, '-c', {script!r}], **{options!r})"
    return f"import subprocess, sys, time; {start}; time.sleep(120)"


def started(supervisor, script):
    lines = []
    child = supervisor.start("child", [sys.executable, "-c", script], os.environ, lines.append)
    eventually(lambda: lines)
    return child


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("script", "killed"), [(SLEEP, []), (STUBBORN, ["child"])])
def test_a_child_that_ignores_sigterm_is_killed_and_reported(script, killed):
    with Supervisor() as supervisor:
        child = started(supervisor, script)
        assert supervisor.stop([child], 1 if killed else 30) == (killed, [])
        assert not child.alive


@pytest.mark.parametrize("own_session", [False, True])
def test_a_process_left_behind_is_killed_and_reported(own_session):
    with Supervisor() as supervisor:
        child = started(supervisor, spawning(SLEEP, start_new_session=own_session))
        processes = child.descendants()
        stopped = supervisor.stop([child], 30)
    assert len(processes) == 2 and len(stopped.leaked) == 1 and not stopped.killed
    assert not any(map(running, processes))


def test_a_childs_error_line_explains_its_exit():
    with Supervisor() as supervisor:
        child = started(supervisor, "print('(Engine) afd: error: No luck.'); print('x'); exit(3)")
        eventually(lambda: not child.alive)
        assert child.describe_exit() == "No luck."


def test_no_child_or_grandchild_outlives_a_sigkilled_supervisor():
    launcher = (
        "import os, sys, time; from afdserve.launch.supervisor import Supervisor; s = Supervisor();"
        f"s.start('child', [sys.executable, '-c', {spawning(SLEEP)!r}], os.environ, print);"
        "time.sleep(120)"
    )
    with subprocess.Popen([sys.executable, "-uc", launcher], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"up\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3
    eventually(lambda: not any(map(running, family)))


def test_the_first_signal_is_the_one_remembered():
    before = signal.getsignal(signal.SIGINT)
    with StopRequest.listening() as request:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
    assert request.signal == signal.SIGINT
    assert signal.getsignal(signal.SIGINT) is before
