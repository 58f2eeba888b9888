"""The settings under `additional_config["afd"]`; docs/configuration.md describes each."""

from collections.abc import Callable, Mapping
from typing import Any

from afdserve.config.settings import (  # noqa: F401
    ALL_LAYERS,
    CPU,
    DEFAULT_API_PORT,
    DEFAULT_HOST,
    DEFAULT_PORT,
    GIB,
    MAX_FFN_RANKS,
    MAX_LANE_TOKENS,
    MAX_NAME,
    AfdConfig,
    ConnectorSettings,
    Device,
    Endpoint,
    Room,
)
from afdserve.config.values import (
    choice,
    parse_devices,
    parse_endpoints,
    parse_host,
    parse_indices,
    parse_layers,
    parse_room,
    parse_tenant,
    scalar,
    suggestion,
)
from afdserve.errors import ConfigError

EXTRA = "connector_extra_config"
TRANSPORTS = ("auto", "local", "network", "collective")
ASYNC_CONNECTOR = "CAMAsyncAFDConnector"
ALWAYS_ASYNC = (ASYNC_CONNECTOR, "GpuAsyncAFDConnector")
CONNECTOR_ALIASES = {
    "P2pNcclAFDConnector": "auto",
    "DeepEPM2NAFDConnector": "auto",
    "GpuAsyncAFDConnector": "auto",
    "P2pHcclAFDConnector": "collective",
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

_SECONDS = scalar(float, gt=0, le=1e6)
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "role": choice("attention", "ffn"),
    "connector": choice(*TRANSPORTS, *CONNECTOR_ALIASES),
    "host": parse_host,
    "port": scalar(int, ge=1, le=65535),
    "ffn_endpoints": parse_endpoints,
    "num_attention_ranks": scalar(int, ge=1),
    "num_ffn_ranks": scalar(int, ge=1, le=MAX_FFN_RANKS),
    "ffn_replicas": scalar(int, ge=1, le=MAX_FFN_RANKS),
    "ffn_ranks": parse_indices,
    "attention_devices": parse_devices,
    "ffn_devices": parse_devices,
    "async": scalar(bool),
    "enable_dbo": scalar(bool),
    "compute_gate_on_attention": scalar(bool),
    "afd_process_group_timeout_s": _SECONDS,
    "recovery_timeout_s": _SECONDS,
    "resident_experts": parse_room,
    "resident_layers": parse_layers,
    "tenant": parse_tenant,
    "bind_host": parse_host,
    EXTRA: scalar(dict),
}
_CONNECTOR_PARSERS: dict[str, Callable[[Any], Any]] = {
    "lane_tokens": scalar(int, ge=1, le=MAX_LANE_TOKENS),
    "sync_wait_ms": scalar(float, ge=0, le=10_000),
    "peer_timeout_s": scalar(float, ge=1, le=1e6),
    "network_interface": scalar(str, min_length=1),
    "network_backend": choice("auto", "tcp", "nixl"),
    "network_fp8": scalar(bool),
    "fp8_rows": scalar(bool),
    "max_lanes": scalar(int, ge=1),
    "max_lane_mib": scalar(int, ge=1),
    "piece_tokens": scalar(int, ge=1, le=MAX_LANE_TOKENS),
    "spare_replicas": scalar(int, ge=0, le=MAX_FFN_RANKS),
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
    if connector in ALWAYS_ASYNC and not values.setdefault("async", True):
        raise ConfigError(
            f'{connector} is always async. Drop "async": false, or use '
            f'"{CONNECTOR_ALIASES[connector]}".'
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
    if config.resident_layers == ALL_LAYERS and (
        config.resident_experts.is_given or config.enable_dbo or len(endpoints) > 1
    ):
        raise ConfigError(
            "With --resident-layers all no expert is sent, so --resident-experts, --enable-dbo and "
            "further FFN ranks have no use. Drop those."
        )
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
