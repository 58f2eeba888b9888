"""Memory that another process can map from a file descriptor.

It has no name, so it is private to the processes given the descriptor and vanishes with the last
of them. Either side may die while the other still reads or writes it.
"""

import fcntl
import mmap
import os
from collections.abc import Callable
from typing import Protocol

import torch

from afdserve.errors import ProtocolError


class Region(Protocol):
    fd: int
    size: int
    data: torch.Tensor
    """The bytes, as uint8."""

    def close(self) -> None:
        """Let go of the region. No device work may still refer to it."""


class HostRegion:
    def __init__(self, size: int, descriptor: int | None = None, name: str = "afd-lane") -> None:
        """Allocate `size` zeroed bytes, or map that many of a peer's region."""
        if descriptor is None:
            self.fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.ftruncate(self.fd, size)
            fcntl.fcntl(self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        else:
            # Touching a page beyond the end of the file would kill this process.
            sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if not sealed or os.fstat(descriptor).st_size < size:
                raise ProtocolError("the shared memory is too small, or could shrink")
            self.fd = os.dup(descriptor)
        self.size = size
        self.view = memoryview(mmap.mmap(self.fd, size))
        self.data = torch.frombuffer(self.view, dtype=torch.uint8)
        self.on_close: list[Callable[[], None]] = []

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()
        os.close(self.fd)
