"""The `local` transport: the FFN rank maps the lane, and reads and writes it in place."""

import contextlib
from collections.abc import Sequence

import torch

from afdserve.backends.memory import HostRegion, Region
from afdserve.errors import AfdError
from afdserve.exchange.control.messages import Attached, AttachLocal, Identity
from afdserve.exchange.lane import layout as mailbox
from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import Mailbox
from afdserve.exchange.lane.remote import Attachment, Inbox, Request, Signal, Station

DESCRIPTORS_PER_LANE = 3


def offer(
    lanes: Sequence[tuple[Mailbox, Doorbell]], slot: int, *, rings: bool
) -> tuple[AttachLocal, list[int]]:
    """The message and descriptors that let another process answer in `slot`."""
    box = lanes[0][0]
    message = AttachLocal(
        lanes=len(lanes),
        tokens=box.tokens,
        slot=slot,
        slots=box.slots,
        payload_on_device=box.payload.data.is_cuda,
        payload_bytes=box.payload.size,
        rings=rings,
    )
    return message, [fd for b, bell in lanes for fd in (b.control.fd, b.payload.fd, bell.fd)]


def open_lanes(
    message: AttachLocal,
    descriptors: Sequence[int],
    identity: Identity,
    device: torch.device,
    cleanup: contextlib.ExitStack,
) -> list[tuple[Mailbox, Doorbell]]:
    """Map what `offer` sent. `cleanup` unmaps it."""
    if message.slot >= message.slots:
        raise AfdError(f"slot {message.slot} is beyond the lane's {message.slots}")
    if message.payload_on_device and device.type != "cuda":
        raise AfdError("the lane is in GPU memory, which a rank on the CPU cannot map")
    lanes = []
    for at in range(0, len(descriptors), DESCRIPTORS_PER_LANE):
        control_fd, payload_fd, doorbell_fd = descriptors[at : at + DESCRIPTORS_PER_LANE]
        control = HostRegion(Mailbox.control_bytes(identity, message.tokens), control_fd)
        cleanup.callback(control.close)
        payload: Region
        if message.payload_on_device:
            from afdserve.backends.cuda.driver import DeviceRegion

            payload = DeviceRegion(message.payload_bytes, device, payload_fd)
        else:
            size = Mailbox.payload_bytes(identity, message.tokens, message.slots)
            payload = HostRegion(size, payload_fd)
        cleanup.callback(payload.close)
        box = Mailbox(identity, message.tokens, message.slots, control, payload)
        lanes.append((box, Doorbell(doorbell_fd)))
    return lanes


class LocalInbox(Inbox):
    def __init__(
        self, station: Station, lane: int, box: Mailbox, doorbell: Doorbell, message: AttachLocal
    ) -> None:
        super().__init__(station, lane, box.tokens)
        self.polled = not message.rings
        self._box, self._doorbell, self._slot = box, doorbell, message.slot
        self._shard = station.shard
        control = box.control.on(station.device).data_ptr()
        signal = Signal(
            control + mailbox.STAMP_AT + 8 * self._slot, control + mailbox.WAKE_AT + 4 * self._shard
        )
        # One object for every request: a GPU stands idle while they are taken.
        self._request = Request(self, 0, 0, box.rows(message.slot, station.device), signal)

    def take(self) -> Request | None:
        word = self._box.unanswered(self._shard, self._slot)
        if word is None:
            return None
        request = self._request
        request.stamp = word
        request.layer, request.tokens = mailbox.layer_of(word), mailbox.tokens_of(word)
        self.check(request.layer, request.tokens)
        return request

    def answered(self, request: Request) -> None:
        if not (request.addresses and request.tokens):
            self._box.mark_answered(self._shard, self._slot, request.stamp)
        if not self.polled:
            self._doorbell.ring()

    def close(self) -> None:
        """The request refers back to this inbox, which would keep the lane's memory mapped."""
        del self._request


def accept(station: Station, message: AttachLocal, descriptors: Sequence[int]) -> Attachment:
    with contextlib.ExitStack() as cleanup:
        lanes = open_lanes(message, descriptors, station.identity, station.device, cleanup)
        inboxes: list[Inbox] = []
        for lane, (box, doorbell) in enumerate(lanes):
            inbox = LocalInbox(station, lane, box, doorbell, message)
            cleanup.callback(inbox.close)
            inboxes.append(inbox)
        reply = Attached("CUDA IPC" if message.payload_on_device else "shared memory")
        return Attachment(reply, inboxes, cleanup.pop_all().close, [station.doorbell.fd])
