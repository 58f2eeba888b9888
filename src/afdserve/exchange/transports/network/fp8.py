"""The FP8 payload of the `network` transport.

A packed row is its values in E4M3, padding to a multiple of four bytes, and one float32 scale,
which maps the row's largest magnitude to E4M3's. A NaN or an infinity spoils only its own row.
"""

import torch

from afdserve.backends import backend_of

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
        self._backend = backend_of(memory.device)
        self._on_own_stream = self._backend.side_stream()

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
                values = self._backend.widen_fp8(self._values[part], self._scales[part])
                if chosen is None:
                    rows[part] = values
                else:
                    rows[chosen[part].to(rows.device)] = values.to(rows.dtype)


def _chunks(count: int) -> list[slice]:
    return [slice(at, min(at + CHUNK_ROWS, count)) for at in range(0, count, CHUNK_ROWS)]
