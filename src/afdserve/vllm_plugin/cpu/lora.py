"""LoRA's products in plain torch.

vLLM's own for the CPU give a token without an adapter the last one loaded, and copy an adapter's
matrices once for each token.
"""

from typing import Any

import torch
import torch.nn.functional as F
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


def _product(x: torch.Tensor, stacked: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Each row times the matrix in its slot of `stacked` [slots, 1, out, in]; zeros for slot -1."""
    x = x.reshape(-1, x.shape[-1]).float()
    out = x.new_zeros(len(x), stacked.shape[2])
    for slot in range(len(stacked)):
        own = slots[: len(x), None] == slot
        out = torch.where(own, F.linear(x, stacked[slot, 0].float()), out)
    return out


def _store(y: torch.Tensor, product: torch.Tensor, first: int = 0, *, add: bool = True) -> None:
    """From column `first` on. Either may be padded to more columns than the other has."""
    columns = y.view(-1, y.shape[-1])[:, first : first + product.shape[1]]
    columns.copy_(product[:, : columns.shape[1]] + (columns if add else 0))


class PortablePunica(PunicaWrapperCPU):
    _has_sampled = False

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        self._has_sampled = False

    def _apply_shrink(
        self, y: torch.Tensor, x: torch.Tensor, stacked: torch.Tensor, scale: float
    ) -> None:
        _store(y, scale * _product(x, stacked, self._token_lora_indices), add=False)

    def _apply_expand(
        self, y: torch.Tensor, x: torch.Tensor, stacked: torch.Tensor, first: int, columns: int,
        add_inputs: bool = True,
    ) -> None:  # fmt: skip
        product = _product(x, stacked, self._token_lora_indices)
        _store(y, product[:, :columns], first, add=add_inputs)

    def add_lora_embedding(
        self, y: torch.Tensor, x: torch.Tensor, stacked: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        _store(y, _product(x, stacked, self._token_lora_indices))

    def add_lora_logits(
        self, y: torch.Tensor, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        """A step's later calls score prompts, and vLLM does not say whose rows those are."""
        if not self._has_sampled:
            slots = self._sampler_indices
            _store(y, _product(scale * _product(x, a, slots), b, slots))
        self._has_sampled = True
