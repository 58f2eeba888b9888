"""One expert layer of a quantised checkpoint, until its matrices are read."""

import functools
from typing import Any

import torch
from torch import nn

from afdserve.errors import ConfigError
from afdserve.experts.packing import Allocate
from afdserve.experts.reference import ExpertWeights
from afdserve.logs import log
from afdserve.vllm_plugin.quantised.deferred import Deferred
from afdserve.vllm_plugin.quantised.drawn import Drawn
from afdserve.vllm_plugin.quantised.matrices import CHECK_FILES
from afdserve.vllm_plugin.quantised.scheme import Scheme
from afdserve.vllm_plugin.quantised.stacks import Stack

MATRICES = ("w13_weight", "w2_weight")


def lacks(name: str, expert: int, layer_name: str) -> ConfigError:
    where = f"{name} of expert {expert} in {layer_name}"
    return ConfigError(f"The checkpoint lacks {where}. {CHECK_FILES}")


class StoredExperts:
    """It moves the layer's matrices to the meta device, and notes what a loader copies there."""

    def __init__(self, layer: Any, drawn_as: Scheme | None) -> None:
        """With `drawn_as` no loader will come, and the experts are random."""
        self._name, self._stacks = layer.layer_name, []
        self._experts = getattr(layer, "held", range(len(layer.w2_weight)))
        for name in MATRICES:
            real = getattr(layer, name)
            meta = nn.Parameter(torch.empty_like(real, device="meta"), requires_grad=False)
            vars(meta).update(vars(real))
            setattr(layer, name, meta)
            self._stacks.append(stack := Stack(meta))
            if drawn_as:
                for expert, target in zip(self._experts, meta.data, strict=True):
                    drawn = Drawn(f"{self._name}.{name}.{expert}", tuple(target.shape), drawn_as)
                    stack.note(target, Deferred.of(drawn))

    @functools.cached_property
    def _packed_bytes(self) -> int | None:
        for name, stack in zip(MATRICES, self._stacks, strict=True):
            if (absent := stack.absent()) is not None:
                raise lacks(name, self._experts[absent], self._name)
        if not any(stack.is_quantised for stack in self._stacks):
            return None
        try:
            return sum(stack.packed_bytes() for stack in self._stacks)
        except ConfigError as error:
            log.warning("%s is dequantised, and so takes more memory. %s", self._name, error)
            return None

    @property
    def bytes(self) -> int:
        """What `read` will take. Both need the loader to have run."""
        return self._packed_bytes or sum(stack.plain_bytes() for stack in self._stacks)

    def read(self, allocate: Allocate | None, **others: Any) -> ExpertWeights:
        up, down = self._stacks
        if self._packed_bytes:
            return ExpertWeights.packed(up.packed(allocate), down.packed(allocate), **others)
        return ExpertWeights(up.plain(allocate), down.plain(allocate), **others)
