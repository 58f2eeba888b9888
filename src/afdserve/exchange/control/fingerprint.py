"""A quick fingerprint of a checkpoint's contents, independent of its path.

Reading hundreds of gigabytes at every start would take minutes, so large tensors are sampled:
the start, middle and end of each matrix, and of each expert in a stacked tensor. That tells
checkpoints, fine-tunes and swapped experts apart. It is no guard against a few flipped bits.
"""

import hashlib
import json
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from afdserve.errors import ConfigError

SAMPLE_BYTES = 512
MAX_HEADER_BYTES = 1 << 27
OPAQUE_FILE_PARTS = 1024


def _samples(fd: int, start: int, size: int, parts: int) -> Iterator[bytes]:
    part = size // parts
    if part <= 3 * SAMPLE_BYTES:
        yield os.pread(fd, size, start)
        return
    for at in range(start, start + part * parts, part):
        for offset in (0, part // 2, part - SAMPLE_BYTES):
            yield os.pread(fd, SAMPLE_BYTES, at + offset)


def _digest(label: str, samples: Iterable[bytes]) -> bytes:
    return hashlib.sha256(label.encode() + b"".join(samples)).digest()


def _tensor_digests(fd: int, size: int) -> Iterator[bytes]:
    (length,) = struct.unpack("<Q", os.pread(fd, 8, 0))
    if length > min(size, MAX_HEADER_BYTES):
        raise ValueError("its header is longer than the file")
    header = json.loads(os.pread(fd, length, 8))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        shape, (begin, end) = entry["shape"], entry["data_offsets"]
        if 8 + length + end > size:
            raise ValueError(f"it ends before tensor {name}")
        parts = max(shape[0], 1) if len(shape) >= 3 else 1
        samples = _samples(fd, 8 + length + begin, end - begin, parts)
        yield _digest(f"{name} {entry['dtype']} {shape}", samples)


def fingerprint(files: Iterable[Path]) -> str:
    """Equal for equal safetensors weights, however they are divided into files."""
    digests: list[bytes] = []
    for path in files:
        with path.open("rb") as file:
            fd, size = file.fileno(), path.stat().st_size
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            if path.suffix != ".safetensors":
                digests.append(_digest(str(size), _samples(fd, 0, size, OPAQUE_FILE_PARTS)))
                continue
            try:
                digests += _tensor_digests(fd, size)
            except (ValueError, KeyError, struct.error) as error:
                raise ConfigError(
                    f"{path} is not a whole safetensors file ({error}). Download it again."
                ) from None
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
