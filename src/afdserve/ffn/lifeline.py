"""Ends a rank's connections the moment it is killed.

Linux closes a dead process's sockets only after freeing its memory, which takes seconds for a
large one. It releases a robust mutex before that. So the rank holds such a mutex, and a companion
process waits for it with a copy of each connection, which it then shuts down.

The companion is this file, run with no site packages, so it imports only the standard library.
"""

import contextlib
import ctypes
import mmap
import os
import select
import socket
import sys
import threading

MUTEX_BYTES = 64
PTHREAD_PROCESS_SHARED = PTHREAD_MUTEX_ROBUST = 1

_libc = ctypes.CDLL(None)


def _map_mutex(descriptor: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * MUTEX_BYTES).from_buffer(mmap.mmap(descriptor, MUTEX_BYTES))


class Lifeline:
    """Held from construction until `close`, both on one thread. Any thread may call `guard`."""

    def __init__(self) -> None:
        import subprocess  # The companion starts sooner without it.

        self._connections, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connections.setblocking(False)
        with theirs, open(os.memfd_create("afd-lifeline"), "r+b") as memory:
            memory.truncate(MUTEX_BYTES)
            self._mutex = _map_mutex(memory.fileno())
            attributes = ctypes.c_int64()
            _libc.pthread_mutexattr_init(ctypes.byref(attributes))
            _libc.pthread_mutexattr_setpshared(ctypes.byref(attributes), PTHREAD_PROCESS_SHARED)
            _libc.pthread_mutexattr_setrobust(ctypes.byref(attributes), PTHREAD_MUTEX_ROBUST)
            _libc.pthread_mutex_init(self._mutex, ctypes.byref(attributes))
            descriptors = [memory.fileno(), theirs.fileno()]
            _libc.pthread_mutex_lock(self._mutex)
            # In a session of its own, to outlive a signal to the rank's process group.
            self._companion = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, *map(str, descriptors)],
                stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=descriptors,
                start_new_session=True,
            )  # fmt: skip

    def guard(self, connection: socket.socket) -> None:
        """The companion lets go of it once it is shut down. Without one, a death shows later."""
        with contextlib.suppress(OSError):
            socket.send_fds(self._connections, [b"+"], [connection.fileno()])

    def close(self) -> None:
        self._companion.kill()
        self._companion.wait()
        _libc.pthread_mutex_unlock(self._mutex)
        self._connections.close()


def _accompany(memory: int, connections: int) -> None:
    mutex, incoming = _map_mutex(memory), socket.socket(fileno=connections)
    died, held, poller = os.eventfd(0), {}, select.poll()

    def wait_for_death() -> None:
        _libc.pthread_mutex_lock(mutex)
        os.eventfd_write(died, 1)

    threading.Thread(target=wait_for_death).start()
    poller.register(died, select.POLLIN)
    poller.register(incoming, select.POLLIN)
    while (ready := [fd for fd, _ in poller.poll()]) != [died]:
        for fd in ready:
            if fd == connections:
                word, descriptors, _, _ = socket.recv_fds(incoming, 1, 1)
                if not word:
                    poller.unregister(incoming)
                for descriptor in descriptors:
                    held[descriptor] = socket.socket(fileno=descriptor)
                    poller.register(descriptor, select.POLLHUP)
            elif fd != died:
                poller.unregister(fd)
                held.pop(fd).close()
    for connection in held.values():
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    _accompany(*map(int, sys.argv[1:]))
