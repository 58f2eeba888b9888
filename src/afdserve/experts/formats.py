"""How experts' matrices are stored, and the float32 values that each format stands for."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from afdserve.experts import FP8_BLOCK
from afdserve.experts.manifest import Layout
from afdserve.experts.packing import Packing

UP, DOWN = 0, 1
MATRICES = ("up", "down")


class ExpertFormat(ABC):
    """It holds whatever the format needs beside the stored matrices, such as scales."""

    @abstractmethod
    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        """One expert's UP or DOWN matrix in float32. This is the reference for every kernel."""

    @property
    def layouts(self) -> tuple[Layout, Layout] | None:
        """Of UP and DOWN, if they are packed."""
        return None

    def tensors(self) -> dict[str, torch.Tensor]:
        """What goes wherever an expert's matrices go, by name. Each is [experts, ...]."""
        return {}

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> "ExpertFormat":
        return self


@dataclass(frozen=True)
class Unquantised(ExpertFormat):
    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        return stored.float()


@dataclass(frozen=True)
class BlockFp8(ExpertFormat):
    """Plain FP8 matrices, for a GPU FFN rank with FP8 instructions."""

    scales: tuple[torch.Tensor, torch.Tensor]
    """Of UP and DOWN: float32 [experts, rows, columns], a value for each square of FP8_BLOCK."""

    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        squares = stored.float().unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        return squares.mul_(self.scales[which][expert, :, None, :, None]).view(stored.shape)


@dataclass(frozen=True)
class Packed(ExpertFormat):
    """FP8 or 4 bits, in the one layout that the CPU's and resident experts' kernels read."""

    packings: tuple[Packing, Packing]
    """Of UP and DOWN."""

    @classmethod
    def of(cls, layouts: tuple[Layout, Layout], tensors: Mapping[str, torch.Tensor]) -> Self:
        """`tensors` has at least what `tensors()` names."""
        up, down = (
            Packing(layout, *(tensors.get(f"{matrix}_{part}") for part in Packing.PARTS))  # type: ignore[arg-type]
            for matrix, layout in zip(MATRICES, layouts, strict=True)
        )
        return cls((up, down))

    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        return self.packings[which].dequantise(stored, expert)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return self.packings[UP].layout, self.packings[DOWN].layout

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{matrix}_{part}": tensor
            for matrix, packing in zip(MATRICES, self.packings, strict=True)
            for part in Packing.PARTS
            if (tensor := getattr(packing, part)) is not None
        }

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Self:
        return self.of(self.layouts, tensors)


UNQUANTISED = Unquantised()
