"""The messages by which transports attach lanes and announce requests."""

from typing import Annotated, ClassVar

import msgspec

from afdserve.config import MAX_FFN_RANKS, MAX_LANE_TOKENS
from afdserve.exchange.control.fields import (
    MAX_LANES_PER_PEER,
    Index,
    LaneIndex,
    Message,
    Name,
    Shard,
)


class _AttachOptions(Message, kw_only=True):
    fp8_rows: bool = False
    """Whether dispatch has quantised the rows, as the FFN rank's Welcome allowed."""


class Attach(_AttachOptions):
    transport: ClassVar[str]
    lanes: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES_PER_PEER)]
    tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_LANE_TOKENS)]


class AttachLocal(Attach):
    """Comes with three descriptors a lane: control block, payload and doorbell."""

    transport = "local"
    slot: Shard
    slots: Annotated[int, msgspec.Meta(ge=1, le=MAX_FFN_RANKS)]
    payload_on_device: bool
    payload_bytes: Index
    rings: bool
    """Whether each dispatch rings the doorbell. A graph cannot, so its lane must be polled."""
    common: Annotated[tuple[Shard, ...], msgspec.Meta(max_length=MAX_FFN_RANKS)] = ()


class AttachNetwork(Attach, omit_defaults=True):
    transport = "network"
    fp8: bool = False
    """Whether rows travel as fp8.py packs them."""
    rdma: bool = False
    """Whether the sender has RDMA. If the FFN rank has too, NIXL carries the rows."""
    nixl: bool = False
    """Whether NIXL must carry them in any case."""

    def __post_init__(self) -> None:
        if self.fp8 and self.fp8_rows:
            raise ValueError("rows cannot be quantised twice")


class AttachCollective(Attach):
    transport = "collective"
    backend: Name
    timeout_s: Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class Attached(Message, omit_defaults=True):
    """For `local` it comes with one descriptor, the answering side's doorbell."""

    backend: Name
    agent: bytes = b""
    """With NIXL: its metadata, then each lane's remote (hidden, answer) address and device."""
    buffers: list[tuple[int, int]] = msgspec.field(default_factory=list)
    device_index: int | None = None
    rdma: bool = False
    store_port: int = 0
    """`collective`: where the pair meets."""


class Declined(Message):
    """This transport cannot join the two ranks, though another might."""

    reason: str


class Full(Message):
    """The FFN rank has no room for the lanes."""

    reason: str
    passing: bool


class Echo(Message):
    """`local`, before an Attach, with the descriptor of GPU memory that starts with a nonce.

    A kernel of the FFN rank stores the nonce, XOR `mask`, in that memory's word for `slot`.
    """

    slot: Shard
    size: Index
    mask: Index


class Echoed(Message):
    pass


class Join(Message):
    """`collective`: the attention rank is now waiting for this FFN rank, and no other, to meet."""


class Dispatch(Message):
    """With no tokens it says that the lane skips this shard, and gets no Answered.

    On `network` without NIXL its rows follow it, and the answer follows the Answered.
    """

    lane: LaneIndex
    layer: Index
    tokens: Index
    routing: bytes = b""
    """`network`: the rows' picks (int32), then their weights (float32)."""


class Answered(Message):
    lane: LaneIndex


LaneMessage = (
    AttachLocal
    | AttachNetwork
    | AttachCollective
    | Attached
    | Declined
    | Full
    | Echo
    | Echoed
    | Join
    | Dispatch
    | Answered
)
