"""Tests that kernels on another GPU really read and write this one's memory.

A driver can grant peer access while the writes are lost, as with ACS behind an IOMMU. Stamps are
in host memory and would still arrive, so the result would be wrong tokens. A copy is no test,
since the driver may stage it through the host.
"""

import contextlib
import secrets
import sys

import torch

from afdserve.backends.base import Backend
from afdserve.config import MAX_FFN_RANKS
from afdserve.exchange.control.channel import Channel
from afdserve.exchange.control.lane_messages import Echo, Echoed
from afdserve.exchange.transports.connection import Connection, Unusable

WORD = torch.int64.itemsize
SIZE = WORD * (1 + MAX_FFN_RANKS)
"""A nonce, then a word for each slot."""


class PeerWriteTest:
    """Memory like a lane's payload. Make it while no stream waits and no graph is captured."""

    def __init__(self, backend: Backend) -> None:
        self._region, self._nonce = backend.allocate(SIZE), secrets.randbits(63)
        self._region.data[:WORD].view(torch.int64).copy_(torch.tensor([self._nonce]))
        backend.synchronize()

    def problem(self, connection: Connection) -> str | None:
        """Why the peer cannot serve lanes in this memory, if it cannot."""
        asked = Echo(connection.slot, self._region.size, secrets.randbits(63))
        try:
            connection.ask(asked, Echoed, [self._region.fd])
        except Unusable as error:
            return f"its GPU has no peer access to this one ({error})"
        echoed = int.from_bytes(self._region.read(WORD * (1 + asked.slot), WORD), sys.byteorder)
        if echoed != self._nonce ^ asked.mask:
            return "its GPU's writes to this one are lost. Check the host's IOMMU and PCIe ACS"
        return None


def echo(message: Echo, channel: Channel, backend: Backend) -> Echoed:
    """The FFN rank's half, on its loop."""
    region = backend.open_device_region(message.size, channel.descriptors(1)[0])
    with contextlib.closing(region):
        words = region.data[:SIZE].view(torch.int64)
        torch.bitwise_xor(words[0], message.mask, out=words[1 + message.slot])
        backend.synchronize()
    return Echoed()
