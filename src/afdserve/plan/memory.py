"""Divides a model between a GPU and host memory before anything loads, for `afd serve`.

The sizes here are estimates, and decide only what cannot wait. The attention rank later measures
what is spare, and gives that to resident experts.
"""

import dataclasses
import math
from typing import NamedTuple

import psutil

from afdserve.backends.devices import Accelerators, accelerators_among
from afdserve.backends.hardware import hardware
from afdserve.backends.limits import memory_quota
from afdserve.config import CPU, GIB, parse_config, parse_each
from afdserve.errors import ConfigError
from afdserve.exchange.transports import shares_lanes
from afdserve.launch.checks import check_servable
from afdserve.launch.deployment import LaunchOptions
from afdserve.logs import log
from afdserve.plan.keys import Keys
from afdserve.plan.model import Model, read_model
from afdserve.plan.shape import describe
from afdserve.vllm_plugin.command_lines import flag_value, has_flag, number_of_flag

DEFAULT_UTILIZATION = 0.92
"""vLLM's."""
CARD_RESERVE = 2.5 * GIB
"""For activations, graphs and what the driver holds."""
HOST_RESERVE = 6 * GIB
"""For the processes themselves."""
SHORTEST_CONTEXT = 4096
UNKNOWN_CACHE_SHARE = 1 / 4
"""Of the card, what is set aside for a KV cache whose size cannot be worked out."""
LAYOUT_KEYS = {
    "attention_devices", "bind_host", "connector", "ffn_devices", "ffn_endpoints", "ffn_ranks",
    "ffn_replicas", "host", "num_attention_ranks", "num_ffn_ranks",
}  # fmt: skip


class Needs(NamedTuple):
    """Bytes."""

    experts: float
    expert_layers: int
    others: float
    cache: float


class Room(NamedTuple):
    """Bytes that the server may take."""

    card: float
    host: float


def spare_on_card(needs: Needs, room: Room) -> float:
    return room.card - CARD_RESERVE - needs.others - needs.cache


def layers_on_card(needs: Needs, room: Room) -> int:
    """The fewest that leave host memory enough for the rest. Raises if the card lacks room."""
    layer, spare = needs.experts / needs.expert_layers, spare_on_card(needs, room)
    if spare < 0:
        raise ConfigError(
            f"Even without its experts, the model needs {-spare / GIB:.1f} GiB more than the "
            f"{room.card / GIB:.1f} that it may take of the GPU: {needs.others / GIB:.1f} for "
            f"weights, {needs.cache / GIB:.1f} for the KV cache and {CARD_RESERVE / GIB:.1f} to "
            "compute in. Raise --gpu-memory-utilization, lower --max-model-len, or try anyway with "
            "--ffn-devices cpu."
        )
    excess = min(max(needs.experts + HOST_RESERVE - room.host, 0), needs.experts)
    if (layers := math.ceil(excess / layer - 1e-9)) > spare // layer:
        raise ConfigError(
            f"The model lacks {(excess - spare // layer * layer) / GIB:.1f} GiB of host memory. "
            f"Its experts take {needs.experts / GIB:.1f}, the host or container has "
            f"{(room.host - HOST_RESERVE) / GIB:.1f} for them, and the GPU {spare / GIB:.1f}. "
            "Free some, use a quantised checkpoint, or try anyway with --ffn-devices cpu."
        )
    return layers


def _model(options: LaunchOptions) -> Model | None:
    checkpoint = options.checkpoint
    if checkpoint.folder is None or not checkpoint.config:
        return None
    try:
        Keys(checkpoint.config)("max_position_embeddings")
        if has_flag(options.vllm_flags, "--hf-overrides"):
            config = {key: x for key, x in checkpoint.config.items() if key != "text_config"}
            return Model(config, *describe(config))
        is_here = checkpoint.weights and not checkpoint.to_download
        return read_model(str(checkpoint.folder / ("" if is_here else "config.json")))
    except ConfigError as reason:
        log.debug("The model's size is unknown: %s", reason)
        return None


def _needs(model: Model, options: LaunchOptions, context: int | None) -> Needs:
    """Of one rank's card, but with all the experts."""
    flags, ranks = options.vllm_flags, options.tensor_parallel
    sizes = model.sizes(context, flag_value(flags, "--kv-cache-dtype") or "auto")
    width = 2 if flag_value(flags, "--dtype") in ("float", "float32") else 1
    experts, others, request = (width * size for size in sizes)
    cache = number_of_flag(flags, "--kv-cache-memory-bytes") or request / ranks
    return Needs(experts, model.shape.expert_layers, others / ranks, cache)


def _room(options: LaunchOptions, cards: list[int], found: Accelerators) -> Room | None:
    totals = [hardware(card, found).total_bytes or 0 for card in cards]
    share = number_of_flag(options.vllm_flags, "--gpu-memory-utilization") or DEFAULT_UTILIZATION
    host = min(memory_quota(), psutil.virtual_memory().available)
    return Room(min(totals) * share, host) if all(totals) else None


def _context(options: LaunchOptions) -> int | None:
    """vLLM fits an `auto` context to whatever is left."""
    if not has_flag(options.vllm_flags, "--max-model-len"):
        return None
    return int(number_of_flag(options.vllm_flags, "--max-model-len") or SHORTEST_CONTEXT)


def _changed(options: LaunchOptions, *flags: str, **settings: object) -> LaunchOptions:
    return dataclasses.replace(
        options, settings=options.settings | settings, vllm_flags=[*options.vllm_flags, *flags]
    )


def _with_layers(options: LaunchOptions, needs: Needs, room: Room) -> LaunchOptions:
    if not (layers := layers_on_card(needs, room)):
        return options
    log.info(
        "Host memory cannot hold all the experts, so %d of their %d layers (%.1f GiB) live only on "
        "the GPU.", layers, needs.expert_layers, layers * needs.experts / needs.expert_layers / GIB,
    )  # fmt: skip
    return _changed(options, resident_layers=min(layers, needs.expert_layers - 1))


def _with_shorter_context(options: LaunchOptions, model: Model, room: Room) -> LaunchOptions:
    """Unless one was asked for: the longest whose cache leaves experts half of what is spare."""
    if has_flag(options.vllm_flags, "--max-model-len", "--kv-cache-memory-bytes"):
        return options
    context = longest = Keys(model.config)("max_position_embeddings")
    while context > SHORTEST_CONTEXT:
        needs = _needs(model, options, context)
        if needs.cache <= spare_on_card(needs, room):
            break
        context = max(context // 2, SHORTEST_CONTEXT)
    if context == longest:
        return options
    log.warning(
        "The context is %d tokens, not the model's %d, whose KV cache would crowd out the experts. "
        "--max-model-len overrides that.", context, longest,
    )  # fmt: skip
    return _changed(options, "--max-model-len", str(context))


def _loads_on_host(options: LaunchOptions) -> bool:
    check_servable(options.checkpoint, 1, [])
    try:
        check_servable(options.checkpoint, 1, [CPU])
    except ConfigError as reason:
        log.warning("%s So both roles share the GPU.", reason)
        return False
    return True


def _fits_whole(options: LaunchOptions, model: Model | None, room: Room) -> bool:
    """The files also hold what a model's sizes leave out, such as a vision tower."""
    files = sum(options.checkpoint.weights.values())
    if model is None:
        return 0 < files <= (1 - UNKNOWN_CACHE_SHARE) * room.card - CARD_RESERVE
    needs = _needs(model, options, _context(options))
    return max(needs.experts, files - needs.others) <= spare_on_card(needs, room)


def _on_one_gpu(options: LaunchOptions, model: Model | None, room: Room | None) -> LaunchOptions:
    config, in_host_memory = parse_config(options.settings), _changed(options, ffn_devices=CPU)
    if config.resident_layers is not None:
        return in_host_memory
    may_be_whole = config.resident_experts.is_auto and not config.enable_dbo
    if room and may_be_whole and _fits_whole(options, model, room):
        log.info("The whole model fits on the GPU, so nothing is sent.")
        return _changed(in_host_memory, resident_layers="all")
    if not config.resident_experts.is_given and not _loads_on_host(options):
        return options
    if not model or not room:
        return in_host_memory
    options = _with_shorter_context(in_host_memory, model, room)
    return _with_layers(options, _needs(model, options, _context(options)), room)


def divide_memory(options: LaunchOptions, found: Accelerators) -> LaunchOptions:
    """`options`, with the settings that put the experts where they fit."""
    config, ranks = parse_config(options.settings), options.attention
    if found.backend != "gpu" or ranks == 0 or not options.starts_ffn:
        return options
    engines = options.data_parallel or options.data_parallel_local or 1
    ranks = ranks or max(engines * options.tensor_parallel, len(config.attention_devices))
    is_laid_out = (
        options.attention or ranks > 1 or LAYOUT_KEYS & parse_each(options.settings).keys()
    )
    if found.count == 1 and not is_laid_out:
        return _on_one_gpu(options, _model(options), _room(options, [0], found))

    # A layout that was asked for is tried, whatever the estimates say.
    cards = accelerators_among(config.attention_devices or range(min(ranks, found.count)))
    on_host = config.ffn_devices == (CPU,) or config.resident_experts.is_given
    wanted = on_host and (config.resident_experts.is_auto or config.resident_experts.is_given)
    is_plain = len(config.endpoints()) == 1 and len(set(cards)) == ranks and shares_lanes(config)
    if not (wanted and is_plain) or config.resident_layers is not None:
        return options
    model, room = _model(options), _room(options, cards, found)
    if not model or not room:
        return options
    needs = _needs(model, options, _context(options))
    # Tensor-parallel ranks divide a resident layer, so what their cards have spare adds up.
    more = (options.tensor_parallel - 1) * spare_on_card(needs, room)
    try:
        return _with_layers(options, needs, room._replace(card=room.card + more))
    except ConfigError:
        return options
