"""A benchmark's result, as it is printed and as it is stored."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import msgspec

from afdserve.errors import ConfigError
from afdserve.plan.shape import Shape

PROFILE_VERSION = 1
DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8_e4m3fn"}
"""What flags and rows call each of torch's dtypes."""
Row = dict[str, str | int | float | None]


class Hardware(msgspec.Struct, frozen=True):
    name: str
    backend: str
    """`gpu` or `cpu`."""
    memory: float
    read_rate: float
    """Bytes a second."""
    flops: float
    """Of a large 16-bit matrix product; on a CPU, a 32-bit one."""


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    version: int = PROFILE_VERSION
    kind: str
    model: str
    shape: Shape
    hardware: Hardware
    rows: list[Row]
    flags: list[str] = []
    """Those that the user passed to vLLM."""
    summary: Row = {}

    def as_json(self) -> str:
        defaults = {field.name: field.default for field in dataclasses.fields(Shape)}
        shape = {k: v for k, v in dataclasses.asdict(self.shape).items() if v != defaults[k]}
        stored = msgspec.structs.asdict(self) | {"shape": shape}
        return msgspec.json.format(msgspec.json.encode(stored)).decode()

    def as_table(self) -> str:
        hardware = self.hardware
        title = (
            f"afd bench {self.kind}: {self.model} on {hardware.name} "
            f"({hardware.read_rate / 1e9:.0f} GB/s, {hardware.flops / 1e12:.3g} TFLOP/s)"
        )
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        cells = [names, *([_cell(row.get(name)) for name in names] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.rjust, line, widths)) for line in cells]
        summary = [f"{name}: {_cell(value)}" for name, value in self.summary.items()]
        return "\n".join([title, "", *table, "", *summary]).rstrip()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return "-" if value is None else str(value)


def read_profile(path: Path) -> Profile:
    fix = "Write one with `afd bench KIND --json > FILE`."
    try:
        data = path.read_bytes()
        # Windows shells redirect output as UTF-16, or with a byte-order mark.
        stored = msgspec.json.decode(data.decode(json.detect_encoding(data)))
        version = stored.get("version") if isinstance(stored, dict) else None
        if isinstance(version, str):
            raise ConfigError(f"{path} has a quoted number, its version. Remove the quotes. {fix}")
        if version != PROFILE_VERSION:
            newer = isinstance(version, int) and version > PROFILE_VERSION
            raise ConfigError(
                f"{path} is not a profile of version {PROFILE_VERSION}. "
                + ("Upgrade afdserve." if newer else fix)
            )
        return msgspec.convert(stored, Profile)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. {fix}") from None
    except (ValueError, msgspec.MsgspecError) as error:
        raise ConfigError(f"{path} is not a profile ({error}). {fix}") from None
