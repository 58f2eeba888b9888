"""How experts' matrices are stored, and the float32 values that each format stands for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from afdserve.experts import FP8_BLOCK

UP, DOWN = 0, 1


class ExpertFormat(ABC):
    """It holds whatever the format needs beside the stored matrices, such as scales."""

    @abstractmethod
    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        """One expert's UP or DOWN matrix in float32. This is the reference for every kernel."""


@dataclass(frozen=True)
class Unquantised(ExpertFormat):
    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        return stored.float()


@dataclass(frozen=True)
class BlockFp8(ExpertFormat):
    scales: tuple[torch.Tensor, torch.Tensor]
    """Of UP and DOWN: float32 [experts, rows, columns], a value for each square of FP8_BLOCK."""

    def dequantise(self, stored: torch.Tensor, which: int, expert: int) -> torch.Tensor:
        squares = stored.float().unflatten(1, (-1, FP8_BLOCK)).unflatten(0, (-1, FP8_BLOCK))
        return squares.mul_(self.scales[which][expert, :, None, :, None]).view(stored.shape)


UNQUANTISED = Unquantised()
