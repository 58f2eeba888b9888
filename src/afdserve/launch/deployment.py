"""Which processes `afd serve` starts on this host, on which devices and ports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from afdserve.backends.devices import (
    Accelerators,
    accelerators_among,
    check_devices,
    cpu_environment,
    nccl_on_one_card,
)
from afdserve.config import (
    ALL_LAYERS,
    CPU,
    DEFAULT_API_PORT,
    AfdConfig,
    Device,
    Endpoint,
    parse_config,
)
from afdserve.errors import ConfigError
from afdserve.exchange.transports import shares_lanes
from afdserve.launch.checkpoint import Checkpoint
from afdserve.launch.checks import check_attention, check_experts, check_servable
from afdserve.logs import log
from afdserve.vllm_plugin.choices import fields_of
from afdserve.vllm_plugin.command_lines import AFD, VLLM, additional_config, has_flag

DRAIN_S = 2
"""How long requests may finish after a signal. More would take Ctrl-C past ten seconds."""


class Launch(NamedTuple):
    name: str
    command: list[str]
    env: dict[str, str]
    """Additions to the launcher's environment."""


@dataclass
class LaunchOptions:
    """What the user asked of `afd serve`."""

    model: str
    settings: dict[str, Any]
    """The "afd" part of the additional config, with the command's flags merged in."""
    attention: int | None = None
    starts_ffn: bool = True
    host: str = "127.0.0.1"
    port: int | None = None
    tensor_parallel: int = 1
    data_parallel: int | None = None
    data_parallel_local: int | None = None
    drain_s: int = DRAIN_S
    ffn_http_port: int | None = None
    other_config: Mapping[str, Any] = field(default_factory=dict)
    vllm_flags: Sequence[str] = ()
    checkpoint: Checkpoint = field(default_factory=Checkpoint)


@dataclass
class Deployment:
    model: str
    config: AfdConfig
    attention: Launch | None
    ffn: dict[int, Launch]
    http: Endpoint | None
    """The API."""
    ffn_http: Endpoint | None
    """`/health` and `/metrics` of this host's FFN ranks."""
    drain_s: int
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    @property
    def tls(self) -> bool:
        """Of the API."""
        return self.attention is not None and has_flag(self.attention.command, "--ssl-certfile")


def _attention_ranks(options: LaunchOptions, config: AfdConfig) -> int:
    tensor = options.tensor_parallel
    engines = options.data_parallel_local
    engines = options.data_parallel if engines is None else engines
    implied = None if engines is None else engines * tensor
    ranks = options.attention
    if implied == 0:
        raise ConfigError(
            "With --data-parallel-size-local 0 this host has no attention rank. For FFN ranks "
            "alone use --attention 0; for a front end alone, `vllm serve`."
        )
    if ranks is None:
        listed = len(config.attention_devices) if len(config.attention_devices) > 1 else 0
        ranks = implied or listed or config.num_attention_ranks or tensor
    if ranks and (ranks % tensor or implied not in (None, ranks)):
        raise ConfigError(
            f"--attention counts data-parallel size times tensor-parallel size, and {ranks} is "
            f"not {engines or 'a whole number'} times {tensor}. Change one of them."
        )
    return ranks


def _devices(
    flag: str, given: Sequence[Device], ranks: int, taken: Sequence[Device], found: Accelerators
) -> list[Device]:
    """Unless given, the accelerators not yet `taken`, in order, then shared ones."""
    check_devices(given, found)
    if not ranks:
        return []
    if len(given) == 1:
        return [given[0]] * ranks
    if given and len(given) != ranks:
        raise ConfigError(
            f"{flag} lists {len(given)} devices for {ranks} ranks. Give one for each rank, or "
            "one for all."
        )
    if given or not found.count:
        return list(given) or [CPU] * ranks
    order = sorted(range(found.count), key=lambda device: device in taken)
    return [order[rank % found.count] for rank in range(ranks)]


def plan_deployment(options: LaunchOptions, found: Accelerators) -> Deployment:
    settings = {key: value for key, value in options.settings.items() if "role" not in key}
    config = parse_config(settings)
    if options.starts_ffn:
        settings["num_ffn_ranks"] = config.shards()
        config = parse_config(settings)
    total = len(config.endpoints())
    ffn_ranks = list(dict.fromkeys(config.ffn_ranks or range(total))) if options.starts_ffn else []
    if any(rank >= total for rank in ffn_ranks):
        raise ConfigError(
            f"--ffn-ranks names rank {max(ffn_ranks)}, but there are {total} FFN ranks. "
            "--ffn counts those of all hosts."
        )
    ranks = _attention_ranks(options, config)
    if not ranks and not ffn_ranks:
        raise ConfigError("With --attention 0 and --ffn 0 there is nothing to start.")

    asked = config.attention_devices if ranks else ()
    attention_devices = _devices("--attention-devices", asked, ranks, config.ffn_devices, found)
    asked = config.ffn_devices or (CPU,) * config.resident_experts.is_given
    ffn_devices = _devices("--ffn-devices", asked, len(ffn_ranks), attention_devices, found)
    attention_cards = accelerators_among(attention_devices)
    if 0 < len(attention_cards) < ranks:
        raise ConfigError("Attention ranks cannot mix CPU and accelerators. Choose one kind.")
    ffn_cards = accelerators_among(ffn_devices)
    if config.resident_experts.is_given and ranks and 0 < len(ffn_cards) == len(ffn_devices):
        raise ConfigError(
            "Resident experts are fetched from an FFN rank in host memory. Drop --ffn-devices, or "
            "--resident-experts."
        )
    loading = attention_devices + ([] if config.resident_layers == ALL_LAYERS else ffn_devices)
    checkpoint, tensor = options.checkpoint, options.tensor_parallel
    check_servable(checkpoint, config.num_ffn_ranks or 1, loading, options.vllm_flags)
    check_experts(checkpoint, config, options.vllm_flags)
    cards = attention_cards + ffn_cards
    if len(set(cards)) < len(cards):
        log.warning("Ranks share a device. That gives the right answers, but is slow.")
    groups = [attention_cards[at : at + tensor] for at in range(0, len(attention_cards), tensor)]
    if any(len(set(group)) < tensor for group in groups):
        raise ConfigError(f"Tensor parallelism of {tensor} needs that many devices. Lower it.")
    settings.pop("ffn_ranks", None)
    settings.update(attention_devices=attention_devices, ffn_devices=ffn_devices)
    if ranks:
        given = {**fields_of(options.vllm_flags), "additional_config": options.other_config}
        backend = found.backend if attention_cards else CPU
        check_attention(checkpoint, parse_config(settings), given, tensor, backend)

    def environment(role: str, device: Device) -> dict[str, str]:
        if device == CPU:
            beside = bool(cards) or (not ranks and found.count > 0)
            sharing = [*attention_devices, *ffn_devices].count(CPU)
            return cpu_environment(beside_accelerators=beside, ranks=sharing)
        shared = set(attention_devices) & set(ffn_devices)
        return nccl_on_one_card(role) if shared and not shares_lanes(config) else {}

    def configured(role: str, **more: Any) -> list[str]:
        return additional_config(options.other_config, {**settings, "role": role, **more})

    ffn = {
        rank: Launch(
            f"ffn {rank}",
            [
                *AFD, "ffn", options.model, "--rank", str(rank), "--device", str(device),
                *configured("ffn"), *options.vllm_flags,
            ],
            environment("ffn", device),
        )
        for rank, device in zip(ffn_ranks, ffn_devices, strict=True)
    }  # fmt: skip
    has_api = ranks and "--headless" not in options.vllm_flags
    http = Endpoint(options.host, options.port or DEFAULT_API_PORT) if has_api else None
    attention = None
    if ranks:
        flags = [*options.vllm_flags, "--tensor-parallel-size", str(options.tensor_parallel)]
        engines = options.data_parallel or ranks // options.tensor_parallel
        flags += ["--data-parallel-size", str(engines), "--shutdown-timeout", str(options.drain_s)]
        if options.data_parallel_local is not None:
            flags += ["--data-parallel-size-local", str(options.data_parallel_local)]
        if http is not None:
            flags += ["--host", http.host, "--port", str(http.port)]
            if not attention_cards and not has_flag(flags, "--api-server-count"):
                flags += ["--api-server-count", "1"]
        counted = max(engines * options.tensor_parallel, config.num_attention_ranks or 0)
        command = [*VLLM, "serve", options.model, *flags]
        command += configured("attention", num_attention_ranks=counted)
        attention = Launch("attention", command, environment("attention", attention_devices[0]))
    ffn_port = options.ffn_http_port or (None if ranks else options.port)
    ffn_http = Endpoint(options.host, ffn_port) if ffn and ffn_port else None
    return Deployment(
        options.model, config, attention, ffn, http, ffn_http, options.drain_s, checkpoint
    )
