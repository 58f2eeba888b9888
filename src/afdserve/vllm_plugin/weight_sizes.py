"""What vLLM's linear layers pass over in silence: a tensor that is too large, and an absent one.

Such a layer cuts its tensor-parallel slice out of whatever it is given, and vLLM counts its
weights as loaded in any case.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from afdserve.logs import log

KNOWN_LOADERS = {
    loader
    for kind in (
        ColumnParallelLinear, MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
    )
    for loader in (kind.weight_loader, kind.weight_loader_v2)
}  # fmt: skip
"""A model's own loader may mean to leave something out."""


def _is_checked(loader: Any) -> bool:
    """A layer that is quantised as it loads has its loaders exchanged meanwhile."""
    is_known = getattr(loader, "__func__", None) in KNOWN_LOADERS
    return is_known and not getattr(loader.__self__.quant_method, "uses_meta_device", False)


def _outputs(layer: Any, part: Any) -> int:
    """Of the checkpoint's tensor for one part of a fused layer, for several, or for all."""
    sizes: dict[Any, int] = dict(enumerate(getattr(layer, "output_sizes", [layer.output_size])))
    if isinstance(layer, QKVParallelLinear):
        copies = layer.num_kv_head_replicas
        sizes = {"q": sizes[0], "k": sizes[1] // copies, "v": sizes[2] // copies}
    parts = sizes if part is None else part if isinstance(part, tuple) else [part]
    return sum(sizes.get(each, layer.output_size) for each in parts)


def _load(
    loader: Any, param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    layer = loader.__self__
    if isinstance(layer, RowParallelLinear):
        dim, whole, own = "input_dim", layer.input_size, layer.input_size_per_partition
    else:
        part = next(iter((*args, *kwargs.values())), None)
        dim, whole, own = "output_dim", _outputs(layer, part), layer.output_size_per_partition
    axis = getattr(param, dim, None)
    if axis is not None and 0 <= axis < min(param.data.dim(), loaded_weight.dim()):
        most = -(-whole * param.data.shape[axis] // own)  # Packed weights and scales are shorter.
        if loaded_weight.shape[axis] > most:
            raise ValueError(f"{layer.prefix} takes {most} along dimension {axis}")
    return loader(param, loaded_weight, *args, **kwargs)


def _corners(layer: Any) -> list[torch.Tensor]:
    """The first value of each part of an unquantised weight."""
    weight = getattr(layer, "weight", None)  # A model may drop it while loading.
    is_plain = type(layer.quant_method) is UnquantizedLinearMethod
    if not is_plain or weight is None or weight.is_meta or weight.ndim < 2:
        return []
    starts = itertools.accumulate(layer.output_partition_sizes[:-1], initial=0)
    return [weight.data[start : start + 1, :1] for start in starts]


@contextlib.contextmanager
def checking_linear_layers(model: nn.Module) -> Iterator[None]:
    """While the model loads. A tensor that is too large raises `ValueError`."""
    loaders: list[tuple[Any, Any]] = [
        (param, loader)
        for param in model.parameters()
        if _is_checked(loader := getattr(param, "weight_loader", None))
    ]
    for param, loader in loaders:
        param.weight_loader = functools.partial(_load, loader)
    layers = dict.fromkeys(loader.__self__ for _, loader in loaders)
    before = {layer: [corner.clone() for corner in _corners(layer)] for layer in layers}
    for corner in itertools.chain(*map(_corners, layers)):
        corner.fill_(torch.nan)
    try:
        yield
    finally:
        for param, loader in loaders:
            param.weight_loader = loader
    absent = []
    for layer, values in before.items():
        for corner, value in zip(_corners(layer), values, strict=False):
            if corner.isnan().any():
                corner.copy_(value)
                absent.append(layer.prefix)
    if absent:  # Some models build layers that they never use, so this cannot be an error.
        log.warning(
            "The checkpoint has no weights for %d of the model's matrices, such as one in %s. If "
            "the model uses them, its answers are wrong: download it again.",
            len(absent),
            absent[0],
        )
