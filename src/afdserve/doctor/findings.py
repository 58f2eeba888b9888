"""What the doctor is asked about, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from afdserve.backends.devices import accelerators_among
from afdserve.config import Device


class Finding(NamedTuple):
    subject: str
    level: str
    """`ok`, `warning` or `problem`. The text of the last two ends with the fix."""
    text: str


@dataclass(frozen=True)
class Needs:
    """What a run asks of this host."""

    backend: str
    attention: Sequence[Device] = ()
    ffn: Sequence[Device] = ()
    unsplit: Sequence[Device] = ()
    """Devices that hold the whole model between them, while no other rank runs."""
    ports: Sequence[tuple[int, str]] = ()
    """Each with the flag that moves it."""
    model: str | None = None
    dtype: str = "auto"
    gsm8k_samples: int | None = None
    """The fewest test samples needed, or None if GSM8K will not run."""
    gsm8k_dir: Path | None = None
    is_open: bool = False
    """Whether `afd serve` is left to divide the model between one GPU and host memory."""
    is_sized: bool = False
    """Whether the caller has itself judged where the weights fit."""

    @property
    def gpus(self) -> set[int]:
        cards = accelerators_among([*self.attention, *self.ffn, *self.unsplit])
        return set(cards) if self.backend == "gpu" else set()
