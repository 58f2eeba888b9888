"""Malformed input on an FFN rank's own loopback port, while real traffic goes on."""

import contextlib
import os
import random
import socket
import struct
import threading

import msgspec
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afdserve.backends.memory import HostRegion
from afdserve.errors import ConfigError, ProtocolError, Refused
from afdserve.exchange.control import handshake, messages
from afdserve.exchange.control.lane_messages import Attached, AttachLocal, AttachNetwork, Dispatch
from afdserve.exchange.control.messages import Caller
from afdserve.exchange.lane import layout
from afdserve.ffn.listener import MAX_UNPROVEN
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

SECRET = "correct-horse-battery"
VALID = [
    messages.Challenge(1, b"nonce"),
    messages.Hello(b"nonce", b"proof", Caller(0, "host", 1, "server"), toy.IDENTITY),
    AttachLocal(1, 16, 0, 1, False, 4096, True),
    messages.Heartbeat(True, ["local"], messages.StepCounters(3)),
    Dispatch(1, 2, 3, b"routing"),
]


@pytest.fixture(scope="module")
def rank():
    """An FFN rank with a secret. A real attention rank must get right answers throughout."""
    with pytest.MonkeyPatch.context() as patch, Deployment() as d:
        patch.setenv("AFD_TOKEN", SECRET)
        process = psutil.Process(d.ffn_process().process.pid)
        exchange, done, outcome = d.attention(), threading.Event(), []

        def traffic():
            while not done.wait(0.01):
                assert_answers(exchange, 5, seed=len(outcome))
                outcome.append(True)

        assert_answers(exchange, 5)
        before, thread = process.memory_info().rss, threading.Thread(target=traffic)
        thread.start()
        yield d, process
        alive = thread.is_alive()
        done.set()
        thread.join(30)
        assert alive and outcome and exchange.counters.failovers == 0
        assert process.memory_info().rss - before < 200 << 20


def assert_dropped(sock):
    sock.settimeout(30)
    with contextlib.suppress(ConnectionError):
        while sock.recv(4096):
            pass


def member(d, number):
    channel, _ = handshake.dial(d.config.endpoint(0), Caller(number, "h", 1, "s"), toy.IDENTITY)
    return contextlib.closing(channel)


@pytest.mark.parametrize("guess", ["", "wrong"])
def test_a_wrong_secret_is_refused_without_revealing_the_right_one(rank, monkeypatch, guess):
    monkeypatch.setenv("AFD_TOKEN", guess)
    with pytest.raises(Refused, match="different AFD_TOKEN") as refusal:
        handshake.dial(rank[0].config.endpoint(0))
    assert SECRET not in str(refusal.value)


def test_the_secret_is_in_no_argument_or_report(rank):
    assert SECRET not in f"{rank[1].cmdline()} {rank[0].status()}"


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(random.Random(0).randbytes(5000), id="random"),
        pytest.param(struct.pack("<I", 40) + random.Random(1).randbytes(40), id="framed-random"),
        pytest.param(struct.pack("<I", 2**32 - 1), id="oversized"),
        pytest.param(struct.pack("<I", 100) + b"short", id="truncated"),
    ],
)
def test_garbage_is_dropped(rank, data):
    with socket.create_connection(rank[0].config.endpoint(0)) as sock:
        sock.sendall(data)
        assert_dropped(sock)
    assert not rank[0].status().unserved_shards


def test_200_silent_connections_keep_nobody_out(rank):
    d, process = rank
    threads = process.num_threads()
    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(d.config.endpoint(0))) for _ in range(200)
        ]
        assert_answers(d.attention(9), 3)
        eventually(lambda: process.num_threads() <= threads + MAX_UNPROVEN + 2)
        for sock in silent:
            assert_dropped(sock)


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        (Dispatch(0, 3, 1, bytes(24)), "layer 3 is beyond"),
        (Dispatch(0, 0, 17, bytes(24 * 17)), "17 tokens are more"),
        (Dispatch(0, 0, 2, bytes(24)), "24 bytes of routing"),
        (Dispatch(1, 0, 1, bytes(24)), "unexpected Dispatch"),
        (Dispatch(0, 0, 1, bytes(5 << 20)), "over the limit"),
    ],
)
def test_a_member_is_held_to_the_limits(rank, header, complaint):
    with member(rank[0], 5) as channel:
        channel.send(AttachNetwork(1, 16))
        channel.expect(Attached, 60)
        with contextlib.suppress(ConnectionError):
            channel.send(header)
        with pytest.raises(Refused, match=complaint):
            channel.receive(30)


def test_expert_ids_out_of_range_reach_no_kernel(rank):
    hidden, ids, weights = toy.batch(3)
    ids[:, 0], ids[1, 1] = toy.EXPERTS, -(2**31)
    answer = rank[0].attention(6).compute(0, hidden, ids, weights)
    assert answer.allclose(toy.expected(0, hidden, ids, weights), atol=1e-4)


def test_a_lane_that_announces_too_many_tokens_is_dropped(rank):
    exchange = rank[0].attention(7)
    memory = exchange.lanes[0].memory
    memory.request[0] = layout.next_request(0, 0, memory.tokens + 1)
    exchange.ring()
    eventually(lambda: "tokens are more than" in exchange.links[0].problem)
    exchange.close()


def test_memory_that_could_shrink_is_not_mapped():
    with open(os.memfd_create("unsealed", os.MFD_ALLOW_SEALING), "wb") as file:
        file.truncate(4096)
        with pytest.raises(ProtocolError, match="could shrink"):
            HostRegion(4096, file.fileno())


def test_lanes_are_not_shared_with_another_user(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with Deployment(connector="local") as d:
        d.ffn()
        with pytest.raises(Refused, match="runs as another user"):
            d.attention()


def test_listening_beyond_loopback_needs_a_secret(monkeypatch):
    monkeypatch.setenv("AFD_TOKEN", " ")
    handshake.check_may_listen("localhost")
    with pytest.raises(ConfigError, match="AFD_TOKEN"):
        handshake.check_may_listen("0.0.0.0")


@pytest.mark.parametrize("message", VALID, ids=lambda message: type(message).__name__)
@given(data=st.data())
def test_a_damaged_message_decodes_to_a_valid_one_or_not_at_all(message, data):
    encoded = bytearray(messages.encode(message))
    assert messages.decode(encoded) == message
    with pytest.raises(ProtocolError):
        messages.decode(encoded[: data.draw(st.integers(0, len(encoded) - 1))])
    at = data.draw(st.integers(0, len(encoded) - 1))
    encoded[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=5))
    with contextlib.suppress(ProtocolError):
        decoded = messages.decode(encoded)
        assert messages.decode(messages.encode(decoded)) == decoded


@given(st.integers(-(2**62), 2**62), st.integers(-(2**62), 2**62))
def test_sizes_beyond_the_limits_do_not_decode(lanes, tokens):
    encoded = msgspec.msgpack.encode({"type": "AttachNetwork", "lanes": lanes, "tokens": tokens})
    if 1 <= lanes <= 2 and 1 <= tokens <= 8192:
        assert messages.decode(encoded) == AttachNetwork(lanes, tokens)
    else:
        with pytest.raises(ProtocolError):
            messages.decode(encoded)
