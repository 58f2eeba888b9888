"""An FFN rank's `network` link in C, against the same in Python."""

import contextlib
import socket
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afdserve.backends.cpu import host
from afdserve.config import ConnectorSettings
from afdserve.errors import AfdError, ProtocolError
from afdserve.exchange.control.channel import MAX_BACKLOG, MAX_MESSAGE_BYTES, Channel
from afdserve.exchange.control.lane_messages import Answered, AttachNetwork, Dispatch
from afdserve.exchange.lane import layout
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.remote import RankContext
from afdserve.exchange.transports.network import ffn_end
from afdserve.exchange.transports.network.payload import bytes_of
from tests import toy
from tests.exchange.test_socket_rows import BEAT, CAPACITY, ROUTING, ROW, frame, requests, wire
from tests.toy import eventually


@contextlib.contextmanager
def attached(compiled, tokens=CAPACITY):
    context = RankContext(
        toy.IDENTITY, host(), 0, Doorbell(), ConnectorSettings(), is_compiled=compiled
    )
    with wire() as (raw, channel):
        channel.limit = MAX_MESSAGE_BYTES
        attachment = ffn_end.End(context).accept(AttachNetwork(2, tokens), channel)
        yield raw, channel, attachment
        attachment.close()


def published(lane):
    word = lane.copy.request[0]
    return (layout.layer_of(word), layout.tokens_of(word)) if word else None


def announced(lane):
    return (request := lane.take()) and (request.layer, request.tokens)


def outcome(compiled, stream, step):
    """What the session and the loop would see of `stream`, if no request were answered."""
    others = []
    with attached(compiled) as (raw, channel, attachment):
        lanes, source = attachment.lanes, attachment.link or channel
        try:
            for at in range(0, len(stream), step):
                raw.sendall(stream[at : at + step])
                while (message := source.receive(0)) is not None:
                    if isinstance(message, Dispatch):
                        lanes[message.lane].announce(message)
                    else:
                        others.append(message)
        except AfdError as error:
            others.append(str(error))
        taken = list(map(published if compiled else announced, lanes))
        return others, taken, [bytes(bytes_of(x.copy.payload.data)) for x in lanes]


@given(st.lists(requests() | st.just(frame(BEAT)), min_size=1, max_size=4), st.integers(1, 500))
def test_whatever_arrives_both_take_and_refuse_the_same(frames, step):
    ours, reference = (outcome(x, b"".join(frames), step) for x in (True, False))
    if "a request is not encoded as afdserve encodes it" not in ours[0]:
        assert ours == reference


@pytest.mark.parametrize("tokens", [1, 11, 127, 128, 255, 256, 2731, 8192])
def test_numbers_and_routing_of_every_width_arrive(tokens):
    routing, rows = (bytes(x % 251 for x in range(tokens * size)) for size in (ROUTING, ROW))
    with attached(True, 8192) as (raw, _, attachment):
        stream = frame(Dispatch(1, 2, tokens, routing), rows) + frame(BEAT)
        (sending := threading.Thread(target=raw.sendall, args=[stream])).start()
        assert attachment.link.receive(30) == BEAT
        sending.join()
        idle, lane = attachment.lanes
        assert (published(idle), published(lane)) == (None, (2, tokens))
        assert b"".join(bytes_of(x[:tokens]) for x in lane.routing) == routing
        assert bytes_of(lane.incoming[:tokens]) == rows


def test_a_request_in_another_encoding_is_refused_by_name():
    wide = frame(Dispatch(0, 0, 0)).replace(b"lane\0", b"lane\xd0\0")
    with attached(True) as (raw, _, attachment):
        raw.sendall(bytes([wide[0] + 1]) + wide[1:])
        with pytest.raises(ProtocolError, match="not encoded as afdserve"):
            attachment.link.receive(30)


def answer(lane, value):
    """As the loop would."""
    lane.outgoing.fill_(value)
    lane.copy.stamp[0] = lane.copy.request[0]


def test_answers_leave_whole_behind_a_full_socket_before_a_heartbeat_is_handed_on():
    tokens = 2048
    request = [Dispatch(lane, 0, tokens, bytes(tokens * ROUTING)) for lane in (0, 1)]
    with attached(True, tokens) as (raw, channel, attachment):
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        peer, link, arrived = Channel(raw), attachment.link, bytearray(tokens * ROW)
        peer.room_for = lambda message: [memoryview(arrived)]
        for header in request:
            peer.send(header, rows=[bytes(tokens * ROW)])
        peer.send(BEAT)
        assert link.receive(30) == BEAT
        for lane in attachment.lanes:
            answer(lane, 1 + lane.number)
        peer.send(BEAT)
        assert link.receive(0.05) is None, "half of an answer is still to go"
        seen = []
        serving = threading.Thread(target=lambda: seen.extend(link.receive(30) for _ in range(2)))
        serving.start()
        for lane in attachment.lanes:
            assert peer.receive(30) == Answered(lane.number)
            assert arrived == bytes_of(lane.outgoing)
        link.flush(time.monotonic() + 30)
        peer.send(Dispatch(0, 1, 1, bytes(ROUTING)), rows=[bytes(ROW)])
        eventually(lambda: published(attachment.lanes[0]) == (1, 1))
        peer.send(BEAT)
        serving.join()
        assert seen == [BEAT, BEAT]


@pytest.fixture
def half_sent():
    """A link that has sent a part of its first lane's answer, to a peer that does not read."""
    tokens = 2048
    with attached(True, tokens) as (raw, channel, attachment):
        channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        peer = Channel(raw)
        peer.send(Dispatch(0, 0, tokens, bytes(tokens * ROUTING)), rows=[bytes(tokens * ROW)])
        peer.send(BEAT)
        assert attachment.link.receive(30) == BEAT and peer.flush()
        answer(attachment.lanes[0], 0)
        yield peer, attachment


def test_a_request_behind_a_heartbeat_does_not_wait_for_that_answer(half_sent):
    peer, attachment = half_sent
    peer.send(BEAT)
    peer.send(Dispatch(1, 1, 1, bytes(ROUTING)), rows=[bytes(ROW)])
    assert attachment.link.receive(0.05) is None
    assert published(attachment.lanes[1]) == (1, 1)


def test_messages_that_cannot_be_handed_on_are_held_within_a_bound(half_sent):
    peer, attachment = half_sent
    peer.socket.sendall(2 * MAX_BACKLOG * frame(Answered(0)))
    with pytest.raises(ConnectionError, match="does not read"):
        attachment.link.receive(30)


def test_no_refusal_can_land_inside_that_answer(half_sent):
    peer, attachment = half_sent
    peer.send(Dispatch(0, 0, 1, bytes(ROUTING)), rows=[bytes(ROW)])
    with pytest.raises(ProtocolError, match="before the last one's answer"):
        attachment.link.receive(30)
    with pytest.raises(BrokenPipeError):
        peer.send(BEAT)
