"""The settings under `additional_config["afd"]`; docs/configuration.md describes each."""

import difflib
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from afdserve.errors import ConfigError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 1239
DEFAULT_API_PORT = 8000
"""vLLM's."""
MAX_FFN_RANKS = 128
MAX_LANE_TOKENS = 8192
MAX_NAME = 256
CPU = "cpu"
EXTRA = "connector_extra_config"

TRANSPORTS = ("auto", "local", "network", "collective")
ASYNC_CONNECTOR = "CAMAsyncAFDConnector"
CONNECTOR_ALIASES = {
    "P2pNcclAFDConnector": "auto",
    "CAMP2pAFDConnector": "collective",
    ASYNC_CONNECTOR: "collective",
}
KEY_ALIASES = {
    "afd_role": "role",
    "afd_connector": "connector",
    "afd_host": "host",
    "afd_port": "port",
    "async_dp": "async",
}

Device = int | str
"""An index among the visible accelerators, or `CPU`."""


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Room(NamedTuple):
    """For resident experts: a share of them, or a size. With neither there is none, or `auto`."""

    share: float = 0.0
    bytes: int = 0
    is_auto: bool = False

    def __str__(self) -> str:
        size = f"{self.bytes / 2**30:.3g}G" if self.bytes else f"{100 * self.share:g}%"
        return "auto" if self.is_auto else size

    @property
    def is_given(self) -> bool:
        return bool(self.share or self.bytes)


class ConnectorSettings(msgspec.Struct, frozen=True, kw_only=True):
    lane_tokens: int = 4096
    sync_wait_ms: float | None = None
    peer_timeout_s: float = 10.0
    network_interface: str | None = None
    network_fp8: bool = False
    max_lanes: int = 256
    max_lane_mib: int = 8192
    network_backend: str = "auto"


class AfdConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Checked settings. A count is None where the user left it to be worked out."""

    role: str = "attention"
    connector: str = "auto"
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    ffn_endpoints: tuple[Endpoint, ...] = ()
    num_attention_ranks: int | None = None
    num_ffn_ranks: int | None = None
    ffn_replicas: int = 1
    ffn_ranks: tuple[int, ...] = ()
    attention_devices: tuple[Device, ...] = ()
    ffn_devices: tuple[Device, ...] = ()
    async_mode: bool = False
    enable_dbo: bool = False
    afd_process_group_timeout_s: float = 600.0
    recovery_timeout_s: float = 600.0
    connector_extra_config: ConnectorSettings = ConnectorSettings()
    notes: tuple[str, ...] = ()
    """Warnings about the settings, for each process to log once."""
    resident_experts: Room = Room(is_auto=True)
    tenant: str | None = None
    bind_host: str | None = None

    def endpoint(self, rank: int) -> Endpoint:
        """Where FFN rank `rank` listens."""
        if not self.ffn_endpoints:
            return Endpoint(self.host, self.port + rank)
        if rank >= len(self.ffn_endpoints):
            raise ConfigError(
                f"ffn_endpoints lists {len(self.ffn_endpoints)} addresses, so FFN rank {rank} "
                "has none. List one for every FFN rank."
            )
        return self.ffn_endpoints[rank]

    def shards(self) -> int:
        """For a host that starts FFN ranks: as given, or as the lists imply."""
        listed = len(self.ffn_endpoints) or len(self.ffn_devices)
        return self.num_ffn_ranks or max(listed // self.ffn_replicas, 1)

    def endpoints(self) -> list[Endpoint]:
        count = len(self.ffn_endpoints) or (self.num_ffn_ranks or 1) * self.ffn_replicas
        return [self.endpoint(rank) for rank in range(count)]


def suggestion(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(sorted(known))}."


def _items(value: Any) -> list[str]:
    if isinstance(value, str):
        return [item for item in re.split(r"[,\s]+", value.strip().strip("[]()")) if item]
    values = value if isinstance(value, list | tuple) else [value]
    return [str(item).strip() for item in values]


def parse_indices(value: Any) -> tuple[int, ...]:
    """Read `2`, `"0, 1"`, `"0-3,6"` or a list of those."""
    indices: list[int] = []
    for item in _items(value):
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", item)
        if found is None or int(found[2] or found[1]) < int(found[1]):
            raise ValueError(f"{item!r} is not an index or a range such as 0-3")
        indices += range(int(found[1]), int(found[2] or found[1]) + 1)
    return tuple(indices)


def parse_devices(value: Any) -> tuple[Device, ...]:
    devices: list[Device] = []
    for item in _items(value):
        devices += [CPU] if item.lower() == CPU else parse_indices(item)
    return tuple(devices)


def parse_host(value: Any) -> str:
    host: str = _scalar(str, min_length=1)(value)
    try:
        host.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a host name or an address") from None
    return host


def parse_tenant(value: Any) -> str:
    text = str(value) if type(value) is int else value
    name: str = _scalar(str, min_length=1, max_length=MAX_NAME)(text)
    return name


def parse_endpoints(value: Any) -> tuple[Endpoint, ...]:
    endpoints = []
    for item in re.split(r"[,\s]+", value.strip()) if isinstance(value, str) else _items(value):
        if not item:
            continue
        found = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):(\d{1,5})", item)
        if found is None or not 0 < int(found[3]) < 65536:
            raise ValueError(f"{item!r} is not host:port")
        endpoint = Endpoint(parse_host(found[1] or found[2]), int(found[3]))
        if endpoint in endpoints:
            raise ValueError(f"{endpoint} is listed twice")
        endpoints.append(endpoint)
    return tuple(endpoints)


def parse_room(value: Any) -> Room:
    """Read `auto`, `0`, `20%` or a size. As in vLLM's flags, `12G` is GiB and `12g` is GB."""
    text = "".join(str(value).split())
    if text.lower() == "auto":
        return Room(is_auto=True)
    found = re.fullmatch(r"(\d{1,12}(?:\.\d*)?|\.\d+)(?:(%)|([kmgt])(i?b|i)?)?", text, re.I)
    if found is None or (float(found[1]) and not found[2] and not found[3]):
        raise ValueError("write a share such as 20%, a size such as 12G, 0 or auto")
    number, unit, suffix = float(found[1]), found[3], (found[4] or "").lower()
    if unit:
        binary = "i" in suffix or (unit.isupper() and not suffix)
        size = number * (1024 if binary else 1000) ** (1 + "kmgt".index(unit.lower()))
        return Room(bytes=math.ceil(size))
    if number > 100:
        raise ValueError("a share is at most 100%")
    return Room(share=number / 100)


def _scalar(kind: Any, **limits: Any) -> Callable[[Any], Any]:
    checked: Any = Annotated[kind, msgspec.Meta(**limits)]
    return lambda value: msgspec.convert(
        value.strip() if isinstance(value, str) else value, checked, strict=False
    )


def _choice(*names: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        for name in names:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(f"there is no such choice. {suggestion(str(value), names)}".rstrip("."))

    return parse


_SECONDS = _scalar(float, gt=0, le=1e6)
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "role": _choice("attention", "ffn"),
    "connector": _choice(*TRANSPORTS, *CONNECTOR_ALIASES),
    "host": parse_host,
    "port": _scalar(int, ge=1, le=65535),
    "ffn_endpoints": parse_endpoints,
    "num_attention_ranks": _scalar(int, ge=1),
    "num_ffn_ranks": _scalar(int, ge=1, le=MAX_FFN_RANKS),
    "ffn_replicas": _scalar(int, ge=1, le=MAX_FFN_RANKS),
    "ffn_ranks": parse_indices,
    "attention_devices": parse_devices,
    "ffn_devices": parse_devices,
    "async": _scalar(bool),
    "enable_dbo": _scalar(bool),
    "compute_gate_on_attention": _scalar(bool),
    "afd_process_group_timeout_s": _SECONDS,
    "recovery_timeout_s": _SECONDS,
    "resident_experts": parse_room,
    "tenant": parse_tenant,
    "bind_host": parse_host,
    EXTRA: _scalar(dict),
}
_CONNECTOR_PARSERS: dict[str, Callable[[Any], Any]] = {
    "lane_tokens": _scalar(int, ge=1, le=MAX_LANE_TOKENS),
    "sync_wait_ms": _scalar(float, ge=0, le=10_000),
    "peer_timeout_s": _scalar(float, ge=1, le=1e6),
    "network_interface": _scalar(str, min_length=1),
    "network_backend": _choice("auto", "tcp", "nixl"),
    "network_fp8": _scalar(bool),
    "max_lanes": _scalar(int, ge=1),
    "max_lane_mib": _scalar(int, ge=1),
}


def _read(key: str, value: Any, parser: Callable[[Any], Any]) -> Any:
    try:
        return parser(value)
    except ValueError as error:
        reason = str(error).rstrip(".")
        end = "" if reason.endswith("?") else "."
        raise ConfigError(f"The AFD setting {key!r} cannot be {value!r}: {reason}{end}") from None


def _connector_settings(raw: Mapping[str, Any], notes: list[str]) -> ConnectorSettings:
    values = {}
    for key, value in raw.items():
        if key not in _CONNECTOR_PARSERS:
            is_outer = key in _PARSERS or key in KEY_ALIASES
            hint = 'Put it under "afd".' if is_outer else suggestion(key, _CONNECTOR_PARSERS)
            notes.append(f"connector_extra_config[{key!r}] has no effect here. {hint}")
        elif value is not None:
            values[key] = _read(key, value, _CONNECTOR_PARSERS[key])
    return ConnectorSettings(**values)


def parse_each(raw: Any) -> dict[str, Any]:
    """The settings that are set, under their own names, each checked by itself."""
    if not isinstance(raw, Mapping):
        raise ConfigError(
            f'"afd" must be a JSON object such as {{"role": "attention"}}, not {raw!r}.'
        )
    values: dict[str, Any] = {}
    for written, value in raw.items():
        key = KEY_ALIASES.get(written, written)
        if key in _CONNECTOR_PARSERS:
            raise ConfigError(f'{key!r} is a setting of the connector. Put it under "{EXTRA}".')
        if key not in _PARSERS:
            hint = suggestion(written, [*_PARSERS, *KEY_ALIASES])
            raise ConfigError(f"{written!r} is not an AFD setting. {hint}")
        if value is None:
            continue
        parsed = _read(written, value, _PARSERS[key])
        if values.setdefault(key, parsed) != parsed:
            raise ConfigError(f"The AFD setting {key!r} and its alias disagree. Keep one of them.")
    return values


def parse_config(raw: Any) -> AfdConfig:
    """Check what a user wrote under `"afd"`. A null value stands for the default."""
    values = parse_each(raw)
    connector = values.get("connector", "auto")
    if connector == ASYNC_CONNECTOR and not values.setdefault("async", True):
        raise ConfigError(
            f'{ASYNC_CONNECTOR} is always async. Drop "async": false, or use "collective".'
        )
    notes: list[str] = []
    if not values.pop("compute_gate_on_attention", True):
        notes.append("compute_gate_on_attention=false has no effect: attention ranks always route.")
    values["connector"] = CONNECTOR_ALIASES.get(connector, connector)
    values["async_mode"] = values.pop("async", False)
    values[EXTRA] = _connector_settings(values.get(EXTRA, {}), notes)
    config = AfdConfig(**values, notes=tuple(notes))
    _check_together(config)
    return config


def _check_together(config: AfdConfig) -> None:
    wanted = (config.num_ffn_ranks or 1) * config.ffn_replicas
    endpoints = config.endpoints()
    if len(endpoints) < wanted:
        raise ConfigError(
            f"ffn_endpoints lists {len(endpoints)} addresses for {wanted} FFN ranks. "
            "List one for every rank."
        )
    if len(endpoints) > MAX_FFN_RANKS:
        raise ConfigError(
            f"{len(endpoints)} FFN ranks are more than the limit, {MAX_FFN_RANKS}. Use fewer "
            "shards or replicas."
        )
    if endpoints[-1].port > 65535:
        raise ConfigError(f"FFN ranks would need ports up to {endpoints[-1].port}. Lower the port.")
    if config.connector == "collective" and config.ffn_replicas > 1:
        raise ConfigError("The collective connector cannot use replicas. Use auto, or drop them.")
    if config.resident_experts.is_given and config.connector == "collective":
        raise ConfigError("The collective connector cannot keep resident experts. Use auto.")
    if config.resident_experts.is_given and (config.num_ffn_ranks or 1) > 1:
        raise ConfigError(
            f"Resident experts need one shard, not {config.num_ffn_ranks}. Drop --ffn, or "
            "--resident-experts."
        )


def refuse_unwrapped(others: Mapping[str, Any]) -> None:
    """`others` is an additional config less "afd". A setting of ours would be ignored there."""
    if stray := [key for key in others if key in _PARSERS or key in KEY_ALIASES]:
        raise ConfigError(
            f'{stray[0]!r} belongs under "afd". Write {{"afd": {{"{stray[0]}": ...}}}}.'
        )


def from_additional_config(additional: Any) -> AfdConfig | None:
    """The AFD settings in vLLM's `additional_config`, or None if AFD is not configured."""
    if isinstance(additional, Mapping) and "afd" in additional:
        return parse_config(additional["afd"])
    return None
