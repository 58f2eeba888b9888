"""Everything that peers say to each other. Messages are typed MessagePack, never pickles.

A connection opens with Challenge (FFN rank), Hello (caller), and Welcome or Refusal. A status
caller then gets a Report. An attention rank sends one Attach and gets Attached; from then on the
FFN rank echoes each Heartbeat, and `network` and `collective` also carry Dispatch and Answered.
The host copy of the experts changes hands on a connection of its own, in SharedExperts.
"""

from typing import Annotated, Any, Literal

import msgspec

from afdserve.config import MAX_FFN_RANKS, MAX_LANE_TOKENS
from afdserve.errors import ProtocolError
from afdserve.exchange.control.fields import Index, Message, Name, Shard, printable
from afdserve.exchange.control.lane_messages import LaneMessage
from afdserve.experts.manifest import Manifest
from afdserve.placement import PLACE_BITS

PROTOCOL_VERSION = 4
SERVER_ID = "AFD_SERVER_ID"
"""A front end sets this for its engines, to tell its own attention ranks from other servers'."""
MAX_LAYERS = 512
MAX_PROBLEM = 1024
BATCH_TOKEN_BOUNDS = tuple(1 << power for power in range(MAX_LANE_TOKENS.bit_length()))
"""The buckets of a Report's batch sizes."""


class Identity(msgspec.Struct, frozen=True):
    """What FFN ranks hold, on which both sides must agree. Layers are numbered by their place in
    `layers`."""

    checkpoint: Name
    """The fingerprint of the routed experts' weights."""
    dtype: Literal["float32", "bfloat16", "float16"]
    quantization: Name | None
    hidden_size: Index
    experts: Index
    top_k: Index
    layers: Annotated[tuple[Name, ...], msgspec.Meta(max_length=MAX_LAYERS)]
    settings: Annotated[tuple[tuple[Name, Name], ...], msgspec.Meta(max_length=64)] = ()
    """Whatever else changes what an expert computes, such as its activation, as (name, value)."""


NO_LAYERS = Identity("no layers", "float32", None, hidden_size=1, experts=1, top_k=1, layers=())
"""Where every layer is resident. An FFN rank then only gathers the status."""


class Caller(msgspec.Struct, frozen=True):
    """An attention rank."""

    rank: Index
    host: Name
    pid: Index
    server: Name
    """Shared by the ranks behind one front end, and by no rank of another or an earlier one."""
    tenant: Name = ""
    is_async: bool = False
    """Whether its requests wait for no other rank's, nor others' for its."""

    def __str__(self) -> str:
        host = printable(self.host)
        return f"Attention rank {self.rank} of {self.tenant!r} on {host} (pid {self.pid})"


class StepCounters(msgspec.Struct):
    steps: int = 0
    graph_steps: int = 0
    split_steps: int = 0
    split_graph_steps: int = 0
    failovers: int = 0
    resident_picks: int = 0
    fetched_picks: int = 0
    sent_picks: int = 0


class Challenge(Message):
    protocol: int
    nonce: bytes


class Hello(Message):
    """`caller` and `identity` are None when only the status is wanted. An attention rank that
    cannot use this FFN rank gives no identity, and sends one Heartbeat for the status to show."""

    nonce: bytes
    proof: bytes
    caller: Caller | None
    identity: Identity | None


class Welcome(Message):
    proof: bytes
    ready: bool
    shard: Shard
    shards: Annotated[int, msgspec.Meta(ge=1, le=MAX_FFN_RANKS)]
    mode: Name
    """For this caller."""
    backend: Name
    device_id: Name
    """The UUID of its GPU, or empty if it is on none."""
    local_address: Name
    experts: Annotated[tuple[Index, ...], msgspec.Meta(max_length=1 << PLACE_BITS)] = ()
    """Once it is ready: those that it holds, in the order of their places."""
    ordinal: Index = 0
    """Differs between the attention ranks that this FFN rank serves, whatever their servers."""
    fp8_rows: bool = False
    """Whether all its layers quantise their rows as dispatch can, and so take them quantised."""

    @property
    def follows_skips(self) -> bool:
        """Whether it holds batches for lanes, and so must hear when one skips its shard."""
        return self.mode == "sync"


class Refusal(Message):
    reason: str


class Report(Message):
    ranks: list[dict[str, Any]]


class BorrowExperts(Message):
    """In place of an Attach, on the Unix socket. The reply is SharedExperts."""


class SharedExperts(Message):
    """Comes with the descriptor of a host copy. It also goes to an FFN rank that is starting."""

    manifest: Manifest
    send_s: Annotated[float, msgspec.Meta(gt=0)]
    """How long the FFN rank takes to read one expert."""
    pick_s: Annotated[float, msgspec.Meta(ge=0)]
    """What each pick of that expert adds."""


class Unserved(msgspec.Struct):
    """A shard to which none of an attention rank's links is attached."""

    shard: Shard
    problem: Annotated[str, msgspec.Meta(max_length=MAX_PROBLEM)]


class Heartbeat(Message):
    ready: bool
    transports: Annotated[list[Name], msgspec.Meta(max_length=4)]
    counters: StepCounters
    answer_seconds: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """The time that requests spent with the slowest shard. In the echo: with this session."""
    unserved: Annotated[tuple[Unserved, ...], msgspec.Meta(max_length=MAX_FFN_RANKS)] = ()
    uptime_seconds: float = 0.0


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(
    Challenge
    | Hello
    | Welcome
    | Refusal
    | Report
    | BorrowExperts
    | SharedExperts
    | Heartbeat
    | LaneMessage
).decode


def encode(message: Message) -> bytes:
    return _encode(message)


def decode(data: bytes | bytearray) -> Message:
    try:
        return _decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message ({error})") from None
