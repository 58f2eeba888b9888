"""Ends a supervisor's children if the supervisor dies without doing so, even by SIGKILL.

It reads their process groups from standard input, a pipe that closes when the supervisor is gone.
"""

import contextlib
import os
import signal
import sys
import time

GRACE_S = 6.0


def signal_group(group: int, number: int) -> bool:
    """Returns whether the group still has members."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
        return True
    return False


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    deadline = time.monotonic() + GRACE_S
    groups = {group for group in groups if signal_group(group, signal.SIGTERM)}
    while groups and time.monotonic() < deadline:
        time.sleep(0.05)
        groups = {group for group in groups if signal_group(group, 0)}
    for group in groups:
        signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
