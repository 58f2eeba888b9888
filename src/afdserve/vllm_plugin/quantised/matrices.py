"""A weight in a checkpoint's files: one matrix or a stack of them, read only when asked."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from afdserve.errors import ConfigError
from afdserve.exchange.control.fingerprint import FileTensor
from afdserve.experts.quantised import Quantised

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
FLOATS = ("F32", "F16", "BF16")
CHECK_FILES = "Check that the checkpoint is complete and matches its config.json."


def faulty(tensor: FileTensor, fault: str) -> ConfigError:
    return ConfigError(f"In {tensor.path}, {tensor.name} {fault}. {CHECK_FILES}")


def expect(tensor: FileTensor, dtypes: Sequence[str], shape: Sequence[int] | None = None) -> None:
    if tensor.dtype not in dtypes:
        raise faulty(tensor, f"is {tensor.dtype}, not {' or '.join(dtypes)}")
    if shape is not None and list(tensor.shape) != list(shape):
        raise faulty(tensor, f"has the shape {list(tensor.shape)}, not {list(shape)}")


def read(tensor: FileTensor, index: int | None = None) -> torch.Tensor:
    """All of it, or `tensor[index]`. A mapped file would count as the rank's own memory."""
    expect(tensor, list(DTYPES))
    if math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize != tensor.size:
        raise faulty(tensor, f"has {tensor.size} bytes for the shape {tensor.shape}")
    shape = tensor.shape if index is None else tensor.shape[1:]
    values = torch.empty(shape, dtype=DTYPES[tensor.dtype], device="cpu")
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.start + (index or 0) * values.nbytes)
            size = file.readinto(values.view(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise faulty(tensor, f"cannot be read ({error.strerror})") from None
    if size != values.nbytes:
        raise faulty(tensor, "is cut short")
    return values


class Matrices(ABC):
    """Construction checks the types and shapes of the tensors, and reads none of any size."""

    main: FileTensor
    """The one to name in an error."""
    shape: tuple[int, ...]
    """[rows, columns] or [count, rows, columns], of the weights that it stands for."""
    dtype = torch.float32
    bits = 4

    @abstractmethod
    def quantised(self, index: int) -> Quantised | None:
        """The matrix `index` of a stack, or the only one. Its codes have `bits`."""

    def values(self, index: int) -> torch.Tensor:
        matrix = self.quantised(index)
        assert matrix is not None, "unquantised matrices have values of their own"
        return matrix.dequantise()

    def _read(self, tensor: FileTensor, index: int) -> torch.Tensor:
        """A scalar beside a stack is for all of it."""
        stacked = len(self.shape) == 3 and tensor.shape[:1] == [self.shape[0]]
        return read(tensor, index if stacked else None)


class Plain(Matrices):
    def __init__(self, tensor: FileTensor) -> None:
        self.main, self.shape, self.dtype = tensor, tuple(tensor.shape), DTYPES[tensor.dtype]
        self.bits = 8 * self.dtype.itemsize

    def quantised(self, index: int) -> None:
        return None

    def values(self, index: int) -> torch.Tensor:
        return self._read(self.main, index)
