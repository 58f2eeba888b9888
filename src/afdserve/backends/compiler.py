"""Builds our C sources on first use, and keeps the result in the user's cache."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from afdserve.errors import AfdError

NATIVE = "-march=native"


class BuildError(AfdError):
    """Its text is the cause alone, for the caller to put in a sentence."""


@functools.cache
def cpu_features() -> frozenset[str]:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith(("flags", "Features")):
            return frozenset(line.partition(":")[2].split())
    return frozenset()


def _writable(folder: Path) -> Path | None:
    """None for a user with no home, or on a read-only root. Each process then builds its own."""
    if not folder.is_absolute():
        return None
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def load(source: Path, flags: Sequence[str]) -> ctypes.CDLL:
    """`source` may include the C files beside it."""
    target = sorted(cpu_features()) if NATIVE in flags else []  # Unlike hosts may share a cache.
    command = [*os.environ.get("CC", "cc").split(), *flags]
    sources = [path.read_text() for path in sorted(source.parent.glob("*.c"))]
    key = hashlib.sha256(repr((sources, command, platform.machine(), target)).encode())
    name = f"{source.stem}-{key.hexdigest()[:16]}.so"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "afdserve"
    try:
        if os.path.exists(cache / name):
            return ctypes.CDLL(str(cache / name))
        with tempfile.TemporaryDirectory(dir=_writable(cache)) as temporary:
            built = Path(temporary) / name
            command += ["-shared", "-fPIC", str(source), "-lm", "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            if built.parents[1] == cache:
                built = built.replace(cache / name)
            return ctypes.CDLL(str(built))
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace")[-500:]
        raise BuildError(said or str(error)) from None
