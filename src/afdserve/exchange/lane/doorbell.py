"""A wake-up signal between threads or processes."""

import contextlib
import os
import select
import time
import weakref
from typing import Protocol


class Bell(Protocol):
    def ring(self) -> None:
        """Have a lane looked at. Any thread may call it, and it waits for no peer."""


class Doorbell:
    """An eventfd. Rings are not lost, but several may wake the listener only once."""

    def __init__(self, descriptor: int | None = None) -> None:
        """Make a doorbell, or take hold of a copy of another process's."""
        if descriptor is None:
            self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        else:
            self.fd = os.dup(descriptor)
            os.set_blocking(self.fd, False)
        self._poller = select.poll()
        self._poller.register(self.fd, select.POLLIN)
        weakref.finalize(self, os.close, self.fd).atexit = False

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_write(self.fd, 1)

    def wait(self, timeout: float) -> bool:
        """Whether it rang. Even with no timeout this lets other Python threads run."""
        if not self._poller.poll(timeout * 1000):
            return False
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)
        return True


class PollPolicy:
    """How long a loop that watches lanes may sleep.

    A graph cannot ring, so its lanes are polled flat out while a step may be running.
    The attention rank rings as each step begins, which is what lets an idle loop sleep.
    """

    SPIN_S = 0.25
    SLEEP_S = 0.1

    def __init__(self) -> None:
        self._spin_until = 0.0

    def saw_activity(self) -> None:
        self._spin_until = time.monotonic() + self.SPIN_S

    def timeout(self, *, polled: bool) -> float:
        return 0.0 if polled and time.monotonic() < self._spin_until else self.SLEEP_S
