"""Describes a host copy of the experts to another process. Importing this loads no torch."""

from typing import Annotated, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=0)]


class StoredTensor(msgspec.Struct, frozen=True, array_like=True):
    offset: Size
    dtype: Literal["float32", "bfloat16", "float16"]
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=3)]


class StoredLayer(msgspec.Struct, frozen=True):
    tensors: dict[Literal["up", "down", "up_bias", "down_bias"], StoredTensor]
    activation: str
    weight_on_input: bool


class Manifest(msgspec.Struct, frozen=True):
    size: Size
    layers: tuple[StoredLayer, ...]
