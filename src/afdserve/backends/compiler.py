"""Builds our C sources on first use, and keeps the result in the user's cache."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from afdserve.errors import AfdError


class BuildError(AfdError):
    """Its text is the cause alone, for the caller to put in a sentence."""


def load(source: Path, flags: Sequence[str], target: Sequence[str] = ()) -> ctypes.CDLL:
    """`source` may include the C files beside it. `target` tells apart the hosts that share a
    cache, if `flags` mean something else on each."""
    command = [*os.environ.get("CC", "cc").split(), *flags]
    sources = [path.read_text() for path in sorted(source.parent.glob("*.c"))]
    key = hashlib.sha256(repr((sources, command, platform.machine(), target)).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "afdserve"
    library = folder / f"{source.stem}-{key.hexdigest()[:16]}.so"
    try:
        if not library.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as temporary:
                built = Path(temporary) / library.name
                command += ["-shared", "-fPIC", str(source), "-lm", "-o", str(built)]
                subprocess.run(command, check=True, capture_output=True, timeout=120)
                built.replace(library)
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace")[-500:]
        raise BuildError(said or str(error)) from None
