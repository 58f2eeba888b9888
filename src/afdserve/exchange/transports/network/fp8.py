"""The FP8 payload of the `network` transport.

A packed row is its values in E4M3, padding to a multiple of four bytes, and one float32 scale,
which maps the row's largest magnitude to E4M3's. A NaN or an infinity spoils only its own row.
"""

import contextlib
from collections.abc import Iterator

import torch

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max
LEAST_SCALE = torch.finfo(torch.float32).tiny
SCALE_BYTES = 4
CHUNK_ROWS = 1024
"""Bounds the float32 temporaries, which on a GPU compete with the KV cache."""


def packed_row_bytes(hidden_size: int) -> int:
    return hidden_size + -hidden_size % SCALE_BYTES + SCALE_BYTES


class PackedRows:
    """Packed rows at the start of the contiguous tensor `memory`.

    Each call is complete when it returns, and waits for no other work on the device.
    """

    def __init__(self, memory: torch.Tensor, tokens: int, hidden_size: int) -> None:
        self.row_bytes = packed_row_bytes(hidden_size)
        data = memory.view(-1).view(torch.uint8)[: tokens * self.row_bytes].view(tokens, -1)
        self._values = data[:, :hidden_size].view(E4M3)
        self._scales = data.view(torch.float32)[:, -1:]
        self._stream = torch.cuda.Stream(memory.device, priority=-1) if memory.is_cuda else None

    def pack(self, rows: torch.Tensor, chosen: torch.Tensor | None = None) -> None:
        """Store `rows`, or only those with the indices `chosen`, from the first place on."""
        with self._on_own_stream():
            for part in _chunks(len(rows if chosen is None else chosen)):
                source = rows[part] if chosen is None else rows[chosen[part].to(rows.device)]
                values = source.to(torch.float32, copy=True)
                scales = values.abs().amax(1, keepdim=True).div_(LARGEST).clamp_(min=LEAST_SCALE)
                self._values[part], self._scales[part] = values.div_(scales), scales

    def unpack(self, rows: torch.Tensor, chosen: torch.Tensor | None = None) -> None:
        """The reverse of `pack`. Rows that are not chosen stay as they are."""
        with self._on_own_stream():
            for part in _chunks(len(rows if chosen is None else chosen)):
                values = _widen(self._values[part], self._scales[part])
                if chosen is None:
                    rows[part] = values
                else:
                    rows[chosen[part].to(rows.device)] = values.to(rows.dtype)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with self._stream:
                yield
            self._stream.synchronize()


def _widen(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if values.is_cuda:
        # Every value reads its scale, which may lie in host memory.
        return values.float().mul_(scales.clone())
    # On a CPU torch converts one value at a time. Moved into a float16's sign, exponent and
    # mantissa, the same bits are worth 1/256 of the value. A row with a NaN has such a scale too.
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(scales * 256)


def _chunks(count: int) -> list[slice]:
    return [slice(at, min(at + CHUNK_ROWS, count)) for at in range(0, count, CHUNK_ROWS)]
