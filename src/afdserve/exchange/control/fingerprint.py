"""A quick fingerprint of a checkpoint's routed experts, independent of its path and other weights.

Reading hundreds of gigabytes at every start would take minutes, so large tensors are sampled:
the start, middle and end of each expert's matrices. That tells apart checkpoints whose experts
were trained, quantised or ordered differently. It is no guard against a few changed values.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from afdserve.errors import ConfigError
from afdserve.logs import log

SAMPLE_BYTES = 512
WHOLE_BYTES = 8192
"""A part up to this size, such as an expert's scales, is read whole."""
MAX_HEADER_BYTES = 1 << 27
OPAQUE_FILE_PARTS = 1024
READERS = 32
DIGITS = 16
SETTLED_S = 2.0
"""A file that changed more recently could change again without its times showing it."""


class Held(NamedTuple):
    """The experts that FFN ranks hold, as far as is needed to find them among the tensors."""

    layers: tuple[str, ...]
    """Their names in the model, which share only a number with those in the checkpoint."""
    experts: int
    least_bytes: int
    """Of one layer's experts, in any format."""
    with_draft: bool = False


class FileTensor(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: list[int]
    start: int
    size: int


def _number(name: str) -> str:
    return next((word for word in name.split(".") if word.isdigit()), "")


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """A safetensors file's entries by name, and where their data begins."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(path.stat().st_size, MAX_HEADER_BYTES):
            raise ValueError("its header is longer than the file")
        header = dict(json.loads(file.read(length)))
    header.pop("__metadata__", None)
    return header, 8 + length


def file_tensors(path: Path) -> list[FileTensor]:
    """Any other kind of file counts as one nameless tensor."""
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        return [FileTensor(path, "", str(size), [OPAQUE_FILE_PARTS, 1, 1], 0, size)]
    try:
        header, data_at = read_header(path)
        tensors = []
        for name, entry in header.items():
            begin, end = (data_at + offset for offset in entry["data_offsets"])
            if end > size:
                raise ValueError(f"it ends before tensor {name}")
            tensors.append(
                FileTensor(path, name, entry["dtype"], entry["shape"], begin, end - begin)
            )
        return tensors
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is not a whole safetensors file ({error}). Download it again."
        ) from None


def _of_experts(tensors: list[FileTensor], held: Held) -> list[FileTensor]:
    """Those under a module `experts`, and stacks with a matrix for each expert, with the scales
    beside them. If these cannot be all of the experts, every tensor."""
    stacked = [x for x in tensors if len(x.shape) >= 3 and x.shape[0] == held.experts]
    stacks = tuple(x.name.removesuffix("weight") for x in stacked)
    numbers = set(map(_number, held.layers))
    found = [
        x
        for x in tensors
        if "experts" in x.name.split(".") or x.name.startswith(stacks)
        if not x.name.endswith("e_score_correction_bias")
        if held.with_draft or (_number(x.name) in numbers and not re.search(r"\bmtp", x.name))
    ]
    sizes: Counter[str] = Counter()
    for tensor in found:
        sizes[_number(tensor.name)] += tensor.size
    if sum(size >= held.least_bytes for size in sizes.values()) >= len(numbers):
        return found
    log.info("The experts cannot be told from the other weights, so both sides must share all")
    return tensors


def _sample(fd: int, start: int, size: int) -> bytes:
    """Digested at once, since the readers' heaps would never give the samples' memory back."""
    offsets = 0, size // 2, size - SAMPLE_BYTES
    reads = [(size, 0)] if size <= WHOLE_BYTES else [(SAMPLE_BYTES, at) for at in offsets]
    return hashlib.sha256(b"".join(os.pread(fd, n, start + at) for n, at in reads)).digest()


def _parts(tensor: FileTensor, experts: int) -> list[tuple[int, int]]:
    stacked = len(tensor.shape) >= 3 or tensor.shape[:1] == [experts]
    count = tensor.shape[0] if stacked and tensor.size > WHOLE_BYTES else 1
    size = tensor.size // count
    return [(tensor.start + part * size, size) for part in range(count)]


def _digests(tensors: list[FileTensor], experts: int, readers: Executor) -> Iterator[bytes]:
    """Of tensors in one file."""
    with tensors[0].path.open("rb") as file:
        fd = file.fileno()
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        reads = [[readers.submit(_sample, fd, *at) for at in _parts(x, experts)] for x in tensors]
        for tensor, samples in zip(tensors, reads, strict=True):
            label = f"{tensor.name} {tensor.dtype} {tensor.shape}".encode()
            yield hashlib.sha256(label + b"".join(x.result() for x in samples)).digest()


def _read(files: list[Path], held: Held) -> str:
    with ThreadPoolExecutor(READERS) as readers:
        tensors = [x for some in readers.map(file_tensors, files) for x in some]
        by_file = defaultdict(list)
        for tensor in (chosen := _of_experts(tensors, held)):
            by_file[tensor.path].append(tensor)
        log.info("Sampling %d tensors in %d files for the fingerprint", len(chosen), len(by_file))
        digests = [x for some in by_file.values() for x in _digests(some, held.experts, readers)]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:DIGITS]


def fingerprint(files: Iterable[Path], held: Held, cache: Path) -> str:
    """Equal for equal experts in safetensors files, however they are divided into files.

    The result is kept in the folder `cache`, if that can be written.
    """
    try:
        stats = {path: path.stat() for path in sorted(map(Path.absolute, files))}
        states = [(str(path), x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in stats.items()]
        # With this file's own text, so that a result never outlives the method that gave it.
        key = repr((states, held)).encode() + Path(__file__).read_bytes()
        kept = cache / hashlib.sha256(key).hexdigest()
        with contextlib.suppress(OSError, ValueError):
            if len(result := kept.read_text()) == DIGITS:
                return result
        settled = all(time.time() - x.st_ctime > SETTLED_S for x in stats.values())
        result = _read(list(stats), held)
    except OSError as error:
        raise ConfigError(f"Cannot read the checkpoint ({error}). Check its files.") from None
    if settled:
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            kept.write_text(result)
    return result
