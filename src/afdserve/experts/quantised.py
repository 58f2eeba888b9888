"""A quantised matrix as checkpoints define it, whatever the order of their bytes."""

from dataclasses import dataclass

import torch

from afdserve.experts.manifest import Kind

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MIDDLE = 8
"""The zero point of 4-bit integers that come without any."""


@dataclass(frozen=True)
class Quantised:
    """A weight is (its code's value - its block's zero) * its block's scale * `factor`."""

    kind: Kind
    codes: torch.Tensor
    """uint8 [rows, columns]: the bits of an E4M3 or E2M1 number, or an integer from 0 to 15."""
    scales: torch.Tensor
    """One for each block. mxfp4 has E8M0's bits and nvfp4 E4M3's, as uint8; the others floats."""
    block: tuple[int, int]
    """The rows and columns that share a scale. The last blocks may be cut short."""
    zeros: torch.Tensor | None = None
    """Only for int4: uint8, in the shape of `scales`."""
    factor: float | None = None
    column_groups: torch.Tensor | None = None
    """With activation order, [columns]: which column of `scales` each takes. GPTQ's `g_idx`."""

    def dequantise(self) -> torch.Tensor:
        rows, columns = (torch.arange(size, device=self.codes.device) for size in self.codes.shape)
        groups = columns // self.block[1] if self.column_groups is None else self.column_groups

        def spread(blocks: torch.Tensor) -> torch.Tensor:
            return blocks.index_select(0, rows // self.block[0]).index_select(1, groups)

        if self.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.kind == "int4":
            values = self.codes.float() - (MIDDLE if self.zeros is None else spread(self.zeros))
        else:
            values = torch.tensor(E2M1, dtype=torch.float32, device=rows.device)[self.codes.int()]
        bits = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
        values *= spread(self.scales.view(bits.get(self.kind, self.scales.dtype)).float())
        return values if self.factor is None else values * self.factor
