"""A killed rank's connections end before its descriptors close."""

import os
import socket
import subprocess
import sys

import psutil

from afdserve.ffn.lifeline import Lifeline
from tests.toy import Deployment, eventually

RANK = """
import socket, sys
from afdserve.ffn.lifeline import Lifeline
(lifeline := Lifeline()).guard(connection := socket.socket(fileno=int(sys.argv[1])))
connection.send(b"up")
sys.stdin.read()
"""


def test_a_kill_ends_a_connection_whose_descriptor_is_still_open():
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", RANK, str(theirs.fileno())]
    options = {"pass_fds": [theirs.fileno()], "stdin": subprocess.PIPE, "start_new_session": True}
    with ours, theirs, subprocess.Popen(command, **options) as rank:
        ours.settimeout(30)
        assert ours.recv(2) == b"up"
        (companion,) = psutil.Process(rank.pid).children()
        os.killpg(rank.pid, 9)
        assert ours.recv(1) == b""
    eventually(lambda: not companion.is_running() or companion.status() == psutil.STATUS_ZOMBIE)


def test_the_companion_lets_go_of_a_connection_that_ended():
    with Deployment() as d:
        companion = psutil.Process(d.ffn()._lifeline._companion.pid)
        eventually(lambda: companion.num_threads() == 2)
        before, exchange = companion.num_fds(), d.attention()
        eventually(lambda: companion.num_fds() == before + 1)
        exchange.close()
        eventually(lambda: companion.num_fds() == before)
    assert not companion.is_running()


def test_a_rank_does_without_a_companion_that_died():
    lifeline = Lifeline()
    lifeline._companion.kill()
    lifeline._companion.wait()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        lifeline.guard(ours)
        ours.send(b"+")
        assert theirs.recv(1) == b"+"
    lifeline.close()
