"""A model's sizes: by its config.json, and by its safetensors headers where they are at hand."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from afdserve.errors import ConfigError
from afdserve.exchange.control.fingerprint import read_header
from afdserve.launch.weight_files import weight_files
from afdserve.plan.keys import Keys
from afdserve.plan.shape import Shape, describe, read_config

NOT_SERVED = re.compile(r"vis(ion|ual)|audio|projector|(^|\.)mtp")


def _stored(files: list[Path], shape: Shape) -> tuple[float, float]:
    """Bytes of the routed experts, and of the language model's other weights."""
    routed, others = 0.0, 0.0
    for path in files:
        header, _ = read_header(path)
        for name, tensor in header.items():
            layer = re.search(r"layers\.(\d+)\.", name)
            if NOT_SERVED.search(name) or (layer and int(layer[1]) >= shape.layers):
                continue
            start, end = tensor["data_offsets"]
            size = (end - start) / (2 if tensor["dtype"] == "F32" else 1)  # Served in 16 bits.
            is_stacked = len(tensor["shape"]) > 2 and tensor["shape"][0] == shape.experts
            if ".experts." in name or (is_stacked and "conv" not in name):
                routed += size
            else:
                others += size
    return routed, others


def _as_stored(shape: Shape, model: str) -> Shape | None:
    """`shape` with the bytes of the checkpoint in the folder `model`, if there is one."""
    files = [path for path in weight_files(Path(model)) if path.suffix == ".safetensors"]
    try:
        routed, others = _stored(files, shape)
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(
            f"The weights in {model} have a damaged header ({error}). Download them again, or "
            "give the path of the config.json."
        ) from None
    dense = others - shape.embedding_bytes
    if not routed or dense <= 0:
        return None
    return replace(
        shape,
        weight_bytes=shape.weight_bytes * routed / shape.expert_bytes,
        dense_weight_bytes=dense / shape.dense_parameters,
    )


class Sizes(NamedTuple):
    expert_bytes: int
    other_bytes: int
    """All other weights of the language model."""
    request_bytes: int
    """One request's cache, without tensor parallelism."""


class Model(NamedTuple):
    config: dict[str, Any]
    shape: Shape
    notes: list[str]
    """What the shape may have missed."""

    def sizes(self, context: int | None = None, kv_cache_dtype: str = "auto") -> Sizes:
        """Without a `context`, for the longest that the model has."""
        shape, context = self.shape, context or Keys(self.config)("max_position_embeddings")
        request = shape.request_bytes(context, is_fp8=kv_cache_dtype.startswith("fp8"))
        return Sizes(round(shape.expert_bytes), round(shape.other_bytes), round(request))


def read_model(model: str) -> Model:
    """`model` is as for `read_config`. One that cannot be sized raises a `ConfigError`."""
    config = read_config(model)
    shape, notes = describe(config)
    return Model(config, _as_stored(shape, model) or shape, notes)
