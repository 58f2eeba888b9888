"""Describes a host copy of the experts to another process. Importing this loads no torch."""

from typing import Annotated, Literal

import msgspec

Size = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
Kind = Literal["fp8", "int4", "mxfp4", "nvfp4"]


class Layout(msgspec.Struct, frozen=True, array_like=True):
    """Of packed matrices. `group` columns of a row have one scale."""

    kind: Kind
    rows: Positive
    columns: Positive
    group: Positive


class StoredTensor(msgspec.Struct, frozen=True, array_like=True):
    offset: Size
    dtype: Literal["float32", "bfloat16", "float16", "int32", "int16", "uint8"]
    shape: Annotated[tuple[Size, ...], msgspec.Meta(max_length=4)]


class StoredLayer(msgspec.Struct, frozen=True):
    tensors: dict[str, StoredTensor]
    activation: str
    weight_on_input: bool
    layouts: tuple[Layout, Layout] | None


class Manifest(msgspec.Struct, frozen=True):
    size: Size
    layers: tuple[StoredLayer, ...]
