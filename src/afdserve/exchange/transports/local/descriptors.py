"""Hands shared lanes to another process of this host, as file descriptors."""

import contextlib
from collections.abc import Sequence

from afdserve.backends.base import Backend
from afdserve.backends.memory import HostRegion, Region
from afdserve.errors import AfdError
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import AttachLocal
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.base import SharedLane
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import LaneMemory

DESCRIPTORS_PER_LANE = 3


def describe(lanes: Sequence[SharedLane], slot: int) -> tuple[AttachLocal, list[int]]:
    """The message and descriptors that let another process answer in `slot`."""
    memory = lanes[0].memory
    message = AttachLocal(
        lanes=len(lanes),
        tokens=memory.tokens,
        slot=slot,
        slots=memory.slots,
        payload_on_device=memory.on_device,
        payload_bytes=memory.payload.size,
        rings=not lanes[0].context.backend.graphs,
        common=memory.common,
        fp8_rows=memory.fp8_rows,
    )
    parts = [part for x in lanes for part in (x.memory.control, x.memory.payload, x.doorbell)]
    return message, [part.fd for part in parts]


def open_lanes(
    message: AttachLocal,
    channel: Channel,
    identity: Identity,
    backend: Backend,
    cleanup: contextlib.ExitStack,
) -> list[tuple[LaneMemory, Doorbell]]:
    """Map what came with `message`. `cleanup` unmaps it. It keeps only the doorbells open."""
    descriptors = channel.descriptors(DESCRIPTORS_PER_LANE * message.lanes)
    if message.slot >= message.slots:
        raise AfdError(f"slot {message.slot} is beyond the lane's {message.slots}")
    lanes, sizes = [], (identity, message.tokens, message.slots)
    for at in range(0, len(descriptors), DESCRIPTORS_PER_LANE):
        control_fd, payload_fd, doorbell_fd = descriptors[at : at + DESCRIPTORS_PER_LANE]
        control = HostRegion(LaneMemory.control_bytes(identity, message.tokens), control_fd)
        cleanup.callback(control.close)
        payload: Region
        if message.payload_on_device:
            payload = backend.open_device_region(message.payload_bytes, payload_fd)
        else:
            payload = HostRegion(LaneMemory.payload_bytes(*sizes, message.common), payload_fd)
        cleanup.callback(payload.close)
        for region in (control, payload):
            region.close_descriptor()
        memory = LaneMemory(*sizes, control, payload, message.common, fp8_rows=message.fp8_rows)
        lanes.append((memory, Doorbell(doorbell_fd)))
    return lanes
