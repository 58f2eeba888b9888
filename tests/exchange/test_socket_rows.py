"""Rows on the link's own socket: the parsers of both ends, and peers that do not keep up."""

import contextlib
import random
import select
import socket
import struct
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from afdserve.backends.cpu import host
from afdserve.config import ConnectorSettings
from afdserve.errors import AfdError, ProtocolError, Refused
from afdserve.exchange.control import channel as channels
from afdserve.exchange.control import handshake, messages
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import Answered, Attached, AttachNetwork, Dispatch
from afdserve.exchange.control.messages import Caller, Heartbeat, StepCounters
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.network import ffn_end
from afdserve.exchange.transports.network.carried_lane import Carrier, Destination, SocketLane
from afdserve.exchange.transports.network.payload import LanePayload
from afdserve.ffn.choice import PLAIN
from afdserve.placement import entry
from tests import toy
from tests.toy import Deployment, assert_answers, eventually

ROW, ROUTING, CAPACITY = layout.row_bytes(toy.IDENTITY), layout.routing_bytes(toy.IDENTITY), 4
BEAT = Heartbeat(True, [], StepCounters())


def frame(message, rows=b""):
    body = messages.encode(message)
    padding = bytes(channels.padding_after(len(body)) if rows else 0)
    return struct.pack("<I", len(body)) + body + padding + rows


@contextlib.contextmanager
def wire():
    """A socket, and a channel at its other end."""
    raw, other = socket.socketpair()
    other.bind("")
    with raw, contextlib.closing(Channel(other)) as channel:
        yield raw, channel


def delivered(raw, channel, stream, step):
    """The messages that `channel` gives while `stream` arrives, `step` bytes at a time."""
    for at in range(0, len(stream), step):
        raw.sendall(stream[at : at + step])
        while (message := channel.receive(0)) is not None:
            yield message


@st.composite
def damaged(draw, stream):
    data = bytearray(stream)
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, 60) | st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


@st.composite
def requests(draw):
    tokens = draw(st.integers(0, CAPACITY + 1) | st.sampled_from([2**31, 2**62]))
    sent = min(tokens, CAPACITY + 1)
    routing = bytes(sent * ROUTING + draw(st.sampled_from([0, 0, 0, 4])))
    header = Dispatch(draw(st.integers(0, 1)), draw(st.integers(0, toy.LAYERS)), tokens, routing)
    return draw(damaged(frame(header, b"\1" * sent * ROW)))


@given(st.lists(requests(), min_size=1, max_size=3), st.integers(1, 500))
def test_whatever_arrives_an_ffn_rank_fills_only_the_rows_of_a_valid_request(frames, step):
    context = RankContext(toy.IDENTITY, host(), 0, Doorbell(), ConnectorSettings())
    with wire() as (raw, channel):
        attachment = ffn_end.End(context).accept(AttachNetwork(1, CAPACITY), channel)
        (lane,) = attachment.lanes
        with contextlib.suppress(AfdError):
            for message in delivered(raw, channel, b"".join(frames), step):
                if isinstance(message, Dispatch) and message.lane == 0:
                    lane.announce(message)
                    request = lane.take()
                    assert request.tokens <= CAPACITY and request.layer < toy.LAYERS
                    assert not lane.rows.hidden[request.tokens :].any()
                    lane.rows.hidden.zero_()
                    lane.answered(request)
        assert not lane.rows.answer.any()
        attachment.close()


@given(st.data(), st.lists(st.booleans(), min_size=1, max_size=CAPACITY), st.integers(1, 500))
def test_whatever_arrives_an_attention_rank_fills_only_the_rows_that_it_sent(data, needed, step):
    memory = LaneMemory.allocate(toy.IDENTITY, CAPACITY, 2, host())
    rows = memory.rows(1, host())
    rows.picks[: len(needed)] = torch.tensor([[entry(not need)] for need in needed])
    memory.route[False][0], memory.request[0] = 1, layout.next_request(0, 0, len(needed))
    whole = frame(Answered(0), b"\1" * sum(needed) * ROW)
    stream = data.draw(damaged(whole * data.draw(st.integers(1, 2))))
    with wire() as (raw, channel):
        to = Destination(channel, 1, 0, False, [])
        carrier = Carrier(channel, [SocketLane(0, memory, Doorbell(), to, LanePayload(memory, 1))])
        carrier.ring()
        with contextlib.suppress(AfdError):
            for message in delivered(raw, channel, stream, step):
                if isinstance(message, Answered):
                    carrier.answered(message)
    written = memory.matrices(host()).view(torch.uint8) != 0
    allowed = torch.zeros_like(written)
    allowed[2, : len(needed)] = torch.tensor(needed)[:, None]
    assert not (written & ~allowed).any()
    if stream == whole:
        assert written.equal(allowed) and memory.stamp[1] == memory.request[0]
    for region in (memory.control, memory.payload):
        region.close()


def test_rows_in_more_runs_than_one_call_takes_arrive_in_order_behind_a_full_socket():
    draw = random.Random(0)
    sent, arrived = memoryview(draw.randbytes(3 << 20)), memoryview(bytearray(3 << 20))
    cuts = [0, *sorted(draw.sample(range(1, len(sent)), 3 * channels.MAX_PARTS)), len(sent)]
    runs = list(map(slice, cuts, cuts[1:]))
    with wire() as (raw, receiver), contextlib.closing(Channel(raw)) as sender:
        sender.send(Answered(0), rows=[sent[run] for run in runs])
        sender.send(BEAT)
        receiver.room_for = lambda message: [arrived[run] for run in runs if message != BEAT]
        assert [receiver.receive(30), receiver.receive(30)] == [Answered(0), BEAT]
    assert arrived == sent


def test_a_peer_that_never_reads_costs_a_bounded_backlog():
    with wire() as (_, channel), pytest.raises(ConnectionError, match="does not read"):
        for _ in range(100 * channels.MAX_BACKLOG):
            channel.send(BEAT)


@pytest.fixture(scope="module", params=["compiled", "plain"])
def pool(request):
    with pytest.MonkeyPatch.context() as patch, Deployment(connector="network") as d:
        patch.setenv(PLAIN, str(int(request.param == "plain")))
        yield d, d.ffn(), d.attention()


def tenant(deployment, tokens):
    endpoint = deployment.config.endpoint(0)
    channel, _ = handshake.dial(endpoint, Caller(5, "h", 1, "s"), toy.IDENTITY)
    channel.send(AttachNetwork(1, tokens))
    channel.expect(Attached, 60)
    return contextlib.closing(channel)


def test_a_tenant_that_stops_in_the_middle_of_its_rows_delays_nobody(pool):
    with tenant(pool[0], 16) as channel:
        channel.socket.sendall(frame(Dispatch(0, 0, 16, bytes(16 * ROUTING)), bytes(5 * ROW)))
        assert_answers(pool[2], 9)
        channel.socket.sendall(bytes(11 * ROW))
        channel.room_for = lambda message: [memoryview(bytearray(16 * ROW))]
        channel.expect(Answered, 30)


def peer_of(channel):
    with contextlib.suppress(OSError):
        return channel.socket.getpeername()


def test_a_tenant_that_does_not_read_its_answer_delays_nobody(pool):
    deployment, ffn, steady = pool
    with tenant(deployment, 8192) as channel:
        own = channel.socket.getsockname()
        with ffn.listener._lock:
            (far,) = [x for x in ffn.listener._channels if peer_of(x) == own]
        far.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        channel.send(Dispatch(0, 0, 8192, bytes(8192 * ROUTING)), rows=[bytes(8192 * ROW)])
        assert select.select([channel.socket], [], [], 30)[0]
        assert_answers(steady, 9)
        assert len(channel.socket.recv(8192 * ROW, socket.MSG_PEEK)) < 8192 * ROW
    eventually(lambda: far.is_closed and not far._backlog)


@pytest.mark.parametrize("message", [Dispatch(0, 1, 0), BEAT], ids=["skips", "heartbeats"])
def test_a_tenant_that_floods_and_never_reads_keeps_nobody_from_an_answer(pool, message):
    def flood():
        with contextlib.suppress(OSError):
            while True:
                channel.socket.sendall(100 * frame(message))

    with tenant(pool[0], 1) as channel:
        (flooding := threading.Thread(target=flood)).start()
        for seed in range(5):
            assert_answers(pool[2], 9, seed)
        channel.shutdown()
        flooding.join()


def test_a_request_that_does_not_wait_for_the_last_answer_is_refused():
    context = RankContext(toy.IDENTITY, host(), 0, Doorbell(), ConnectorSettings())
    with wire() as (raw, channel):
        (lane,) = ffn_end.End(context).accept(AttachNetwork(1, 1), channel).lanes
        raw.sendall(2 * frame(Dispatch(0, 0, 1, bytes(ROUTING)), bytes(ROW)))
        lane.announce(channel.receive(30))
        with pytest.raises(ProtocolError, match="before the last one's answer"):
            channel.receive(30)


def forward(listener, target):
    """One connection, as a published port passes it on."""
    with listener.accept()[0] as near, socket.create_connection(target) as far:
        other = {near: far, far: near}
        with contextlib.suppress(OSError):
            while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@pytest.mark.parametrize("secret", ["right", "wrong"])
def test_one_forwarded_connection_with_the_secret_carries_everything(monkeypatch, secret):
    monkeypatch.setenv("AFD_TOKEN", "right")
    with Deployment(connector="network") as d, socket.create_server(("127.0.0.2", 0)) as port:
        d.ffn_process()
        eventually(lambda: not d.status().unserved_shards, 90)
        threading.Thread(target=forward, args=(port, d.config.endpoint(0)), daemon=True).start()
        monkeypatch.setenv("AFD_TOKEN", secret)
        with pytest.raises(Refused) if secret == "wrong" else contextlib.nullcontext():
            assert_answers(d.attention(ffn_endpoints=f"127.0.0.2:{port.getsockname()[1]}"), 3000)
