"""Tenants that stall while they join, and more of them than a low limit on descriptors holds."""

import contextlib
import datetime
import os
import resource
import socket
import threading
import time

import psutil
import pytest

from afdserve.backends.cpu import CpuBackend, host
from afdserve.errors import Refused
from afdserve.exchange.control import handshake
from afdserve.exchange.control.lane_messages import (
    AttachCollective,
    Attached,
    AttachLocal,
    AttachNetwork,
    Dispatch,
    Join,
)
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.transports.collective import ffn_end as collective
from afdserve.exchange.transports.collective.packet import Buffers
from afdserve.ffn import listener
from tests import toy
from tests.toy import Deployment, assert_answers, eventually


def dial(deployment, rank, address=None):
    address = address or deployment.config.endpoint(0)
    channel, _ = handshake.dial(address, Caller(rank, "h", 1, "s"), toy.IDENTITY)
    return deployment.enter_context(contextlib.closing(channel))


def stalled_in_join(deployment):
    channel = dial(deployment, 5)
    channel.send(AttachCollective(1, 16, "cpu", 600))
    channel.expect(Attached, 60)
    channel.send(Join())
    return channel


def joining():
    return [thread for thread in threading.enumerate() if thread.name == "afd-join"]


def test_a_tenant_that_stalls_in_join_delays_nobody_and_is_let_go_when_it_leaves(monkeypatch):
    monkeypatch.setattr(collective, "PATIENCE", datetime.timedelta(seconds=120))
    with Deployment() as d:
        ffn, steady = d.ffn(), d.attention()
        channel = stalled_in_join(d)
        eventually(joining)
        assert_answers(steady, 5)
        assert_answers(d.attention(1, connector="collective"), 5)
        assert joining()
        channel.shutdown()
        eventually(lambda: not joining() and ffn.report()[0]["lanes"] == 2)


def test_the_ffn_rank_bounds_a_join(monkeypatch):
    monkeypatch.setattr(collective, "PATIENCE", datetime.timedelta(seconds=0.5))
    with Deployment() as d, pytest.raises(Refused, match=r"did not meet .* direct routes"):
        d.ffn()
        stalled_in_join(d).receive(30)


def test_a_collective_tenant_whose_rows_never_come_delays_nobody():
    with Deployment(connector="collective", connector_extra_config={"peer_timeout_s": 600}) as d:
        d.ffn()
        steady, stalled = d.attention(0), d.attention(1)
        stalled.links[0].channel.send(Dispatch(0, 0, 3))
        for seed in range(3):
            assert_answers(steady, 5, seed)
        assert stalled.links[0].attached


class PolledWork(threading.Thread):
    def __init__(self, work):
        super().__init__(target=self._finish, args=[work], daemon=True)
        self.start()

    def _finish(self, work):
        with contextlib.suppress(RuntimeError):
            work.wait()

    def is_completed(self):
        return not self.is_alive()

    def wait(self):
        self.join()


class PolledGroup:
    """Gloo, behaving as a device's library does."""

    def __init__(self, group, aborted):
        self.send = lambda *args: PolledWork(group.send(*args))
        self.recv = lambda *args: PolledWork(group.recv(*args))
        self.abort = aborted.set


def test_a_polled_group_serves_and_is_aborted_alone_when_its_rows_never_come(monkeypatch):
    real, aborted = CpuBackend.process_group, threading.Event()
    monkeypatch.setattr(CpuBackend, "process_group", lambda *x: PolledGroup(real(*x), aborted))
    monkeypatch.setattr(CpuBackend, "polls_transfers", True)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with Deployment(connector="collective") as d:
        d.ffn()
        steady, stalled = d.attention(0, lanes=2), d.attention(1)
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2"
        with monkeypatch.context() as patch:
            patch.setattr(collective, "PATIENCE", datetime.timedelta())
            stalled.links[0].channel.send(Dispatch(0, 0, 3))
            assert aborted.wait(30)
        for seed in range(4):
            assert_answers(steady, 5, seed, lane=seed % 2)
        eventually(lambda: not stalled.links[0].attached)
        (peer,) = stalled.lanes[0].peers
        packet = Buffers(toy.IDENTITY, 3, toy.CPU, fp8_rows=False).packet(3)
        peer.pair.send(packet.data).wait()  # Ends the stand-in's last wait.


def test_256_lanes_attach_within_1024_descriptors():
    with Deployment(connector_extra_config={"peer_timeout_s": 600}) as d:
        process = psutil.Process(d.ffn_process().process.pid)
        eventually(lambda: not d.status().unserved_shards, 90)
        process.rlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        probe, welcome = handshake.dial(d.config.endpoint(0))
        probe.close()
        memory, bell = LaneMemory.allocate(toy.IDENTITY, 1, 1, host()), Doorbell()
        local = AttachLocal(1, 1, 0, 1, False, memory.payload.size, True)
        for rank in range(255):
            channel = dial(d, rank + 1, welcome.local_address if rank else None)
            if rank:
                channel.send(local, [memory.control.fd, memory.payload.fd, bell.fd])
            else:
                channel.send(AttachNetwork(1, 1))
            channel.expect(Attached, 60)
        assert_answers(d.attention(), 3)
        assert d.status().of("ffn")[0]["lanes"] == 256


def test_an_ffn_rank_raises_its_soft_limit():
    _, most = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with Deployment() as d:
        d.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most - 1, most))
        d.ffn()
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (most, most)


def test_a_rank_that_is_out_of_descriptors_says_so_pauses_and_recovers(monkeypatch):
    errors = []

    def accept(sock):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(listener.log, "error", lambda *args: errors.append(time.monotonic()))
    monkeypatch.setattr(listener, "PAUSE_S", 0.1)
    with Deployment() as d:
        d.ffn()
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "accept", accept)
            exchange = d.attention(connect=False)
            eventually(lambda: errors[1:])
        assert errors[1] - errors[0] >= listener.PAUSE_S
        exchange.connect()
        assert_answers(exchange, 3)
