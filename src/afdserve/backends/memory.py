"""Memory that another process can map from a file descriptor.

It has no name, so it is private to the processes given the descriptor and vanishes with the last
of them. Either side may die while the other still reads or writes it.
"""

import ctypes
import fcntl
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from afdserve.errors import ProtocolError


class Region(ABC):
    fd: int
    size: int
    data: torch.Tensor
    """The bytes, as uint8."""

    def read(self, at: int, size: int) -> bytes:
        """From any thread. It waits for no stream, and disturbs no graph that is being captured."""
        return self.data[at : at + size].numpy().tobytes()

    def close_descriptor(self) -> None:
        """Keep the mapping alone, which can then be handed to nobody."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    @abstractmethod
    def close(self) -> None:
        """Let go of the region. No device work may still refer to it."""


class HostRegion(Region):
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
        # Python's own mmap would keep a descriptor for as long as the mapping.
        path = f"/proc/self/fd/{self.fd}"
        self.data = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")
        self.view = self.data.numpy().data
        self.on_close: list[Callable[[], None]] = []

    def free_pages(self) -> None:
        """Give the memory back. Its addresses stay valid, and read as zeros."""
        start, size = ctypes.c_void_p(self.data.data_ptr()), ctypes.c_size_t(self.size)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_REMOVE)

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()
        self.close_descriptor()
