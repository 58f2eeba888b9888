"""The half of a layer that mixes tokens: attention of each kind, linear attention, or Mamba."""

from dataclasses import dataclass
from typing import NamedTuple

from afdserve.plan.keys import Keys, refuse

ACTIVATION_BYTES = 2
STATE_BYTES = 4
INDEX_SCALE_BYTES = 4
INDEXED_RATIO = 4
"""In compressed attention, layers of this ratio have an indexer, and overlap their groups."""
FULL, SLIDING, CHUNKED, LINEAR, MAMBA, NONE = "full", "sliding", "chunked", "linear", "mamba", ""
KINDS = {
    "full_attention": FULL, "attention": FULL, "*": FULL, "indexed_attention": FULL,
    "sliding_attention": SLIDING, "chunked_attention": CHUNKED, "linear_attention": LINEAR,
    "mamba": MAMBA, "M": MAMBA, "E": NONE, "moe": NONE, "-": NONE, "mlp": NONE,
}  # fmt: skip


@dataclass(frozen=True)
class Cache:
    """What some layers keep of a request, and what a query reads of it."""

    bytes: int
    """Of one entry in one layer, in 16 bits."""
    flops: int
    """For one query against one entry."""
    heads: int = 1
    """The most ranks that can divide it between them."""
    layers: int = 1
    window: int = 0
    is_chunked: bool = False
    """Its window empties when it is full, instead of sliding."""
    tokens_an_entry: int = 1
    most_read: int = 0
    """By a query of sparse attention."""
    is_index: bool = False
    """Sparse attention's keys. They are always in FP8, and every rank scores all of them."""
    prefill_flops: int = 0
    """Where a prefill uses another form of the same attention."""

    def entry_bytes(self, tp: int, is_fp8: bool) -> float:
        """On one of `tp` ranks, in all these layers."""
        halved = is_fp8 and not self.is_index
        return self.layers * self.bytes / min(tp, self.heads) / (1 + halved)

    def kept(self, context: float) -> float:
        return min(context, self.window or context) / self.tokens_an_entry

    def read(self, context: float) -> float:
        if self.is_chunked and context > self.window:
            return self.window / 2
        return min(self.kept(context), self.most_read or context)


class Mixer(NamedTuple):
    matrices: dict[str, int]
    """Their usual names in a checkpoint -> their parameters."""
    caches: tuple[Cache, ...] = ()
    state_bytes: int = 0


def _named(module: str, **matrices: int) -> dict[str, int]:
    return {f"{module}.{name}": size for name, size in matrices.items() if size}


def _grouped(get: Keys, kind: str) -> Mixer:
    def own(name: str, *others: str, default: int) -> int:
        """Sliding and global layers may each have sizes of their own."""
        special = [f"swa_{name}"] if kind == SLIDING else [f"global_{name}"]
        special += [name.replace("num_", "num_global_")] * (kind == FULL)
        return get(*special, name, *others, default=default)

    hidden = get("hidden_size")
    heads = own("num_attention_heads", default=get("num_attention_heads"))
    kv_heads = own("num_key_value_heads", "num_attention_groups", default=heads)
    if kind == SLIDING and not get.raw("swa_num_key_value_heads"):
        kv_heads *= get("sliding_kv_multiple", default=1)
    size = own("head_dim", default=max(hidden // heads, 1))
    value, rank = own("v_head_dim", default=size), get("share_q_dim", default=0)
    is_gated, has_no_v = bool(get.raw("attn_output_gate")), get.raw("attention_k_eq_v")
    matrices = _named(
        "self_attn",
        q_proj=hidden * (rank or heads * size * (1 + is_gated)),
        wq=rank * heads * size,
        k_proj=hidden * kv_heads * size,
        v_proj=0 if has_no_v and kind == FULL else hidden * kv_heads * value,
        o_proj=hidden * heads * value,
    )
    window = {SLIDING: "sliding_window", CHUNKED: "attention_chunk_size"}.get(kind)
    cache = Cache(
        ACTIVATION_BYTES * kv_heads * (size + value), 2 * heads * (size + value), kv_heads,
        window=get(window) if window else 0, is_chunked=kind == CHUNKED,
    )  # fmt: skip
    return Mixer(matrices, (cache,))


def _indexer(get: Keys, ratio: int) -> Mixer:
    hidden, heads, size = get("hidden_size"), get("index_n_heads"), get("index_head_dim")
    matrices = _named(
        "self_attn.indexer",
        wq_b=get("q_lora_rank") * heads * size,
        wk=hidden * size * (ratio == 1),
        compressor=4 * hidden * size * (ratio > 1),
        weights_proj=hidden * heads,
    )
    half_of_16_bit_flops = heads * size
    cache = Cache(
        size + INDEX_SCALE_BYTES, half_of_16_bit_flops, tokens_an_entry=ratio, is_index=True
    )
    return Mixer(matrices, (cache,))


def _latent(get: Keys, has_indexer: bool) -> Mixer:
    hidden, heads, latent = get("hidden_size"), get("num_attention_heads"), get("kv_lora_rank")
    rope, plain, value = get("qk_rope_head_dim"), get("qk_nope_head_dim"), get("v_head_dim")
    query, rank = heads * (plain + rope), get("q_lora_rank", default=0)
    matrices = _named(
        "self_attn",
        q_proj=0 if rank else hidden * query,
        q_a_proj=hidden * rank,
        q_b_proj=rank * query,
        kv_a_proj_with_mqa=hidden * (latent + rope),
        kv_b_proj=latent * heads * (plain + value),
        o_proj=hidden * heads * value,
    )
    sparse = get("index_topk", default=0)
    cache = Cache(
        ACTIVATION_BYTES * (latent + rope), 2 * heads * (2 * latent + rope), most_read=sparse,
        prefill_flops=0 if sparse else 2 * (query + heads * value),
    )  # fmt: skip
    indexer = _indexer(get, 1) if sparse and has_indexer else Mixer({})
    return Mixer(matrices | indexer.matrices, (cache, *indexer.caches))


def _compressed(get: Keys, ratio: int) -> Mixer:
    """One entry is both key and value. Recent tokens have one each, and older ones share."""
    hidden, heads, size = get("hidden_size"), get("num_attention_heads"), get("head_dim")
    rank, out, is_indexed = get("q_lora_rank"), get("o_lora_rank"), ratio == INDEXED_RATIO
    matrices = _named(
        "self_attn",
        wq_a=hidden * rank,
        wq_b=rank * heads * size,
        wkv=hidden * size,
        wo_a=heads * size * out,
        wo_b=get("o_groups") * out * hidden,
        compressor=2 * hidden * size * (1 + is_indexed) * (ratio > 1),
    )
    entry = ACTIVATION_BYTES * size, 4 * heads * size
    recent = Cache(*entry, window=get("sliding_window"))
    older = Cache(*entry, tokens_an_entry=ratio, most_read=get("index_topk") * is_indexed)
    indexer = _indexer(get, ratio) if is_indexed else Mixer({})
    return Mixer(matrices | indexer.matrices, (recent, *[older] * (ratio > 1), *indexer.caches))


def _linear(get: Keys) -> Mixer:
    hidden, size = get("hidden_size"), get("linear_key_head_dim")
    keys = get("linear_num_key_heads") * size
    values = get("linear_num_value_heads") * get("linear_value_head_dim")
    matrices = _named(
        "linear_attn", in_proj_qkvz=2 * hidden * (keys + values), out_proj=hidden * values
    )
    return Mixer(matrices, (), STATE_BYTES * values * size)


def _mamba(get: Keys) -> Mixer:
    hidden, heads = get("hidden_size"), get("mamba_num_heads", "mamba_n_heads")
    inner = heads * get("mamba_head_dim", "mamba_d_head")
    state, groups = get("ssm_state_size", "mamba_d_state"), get("n_groups", "mamba_n_groups")
    matrices = _named(
        "mamba", in_proj=hidden * (2 * inner + 2 * groups * state + heads), out_proj=hidden * inner
    )
    return Mixer(matrices, (), STATE_BYTES * inner * state)


def block_pattern(get: Keys, layers: int) -> list[str]:
    """Where each layer is one block, a mixer or a feed-forward one: their kinds. Else empty."""
    kinds = get.each_layer("hybrid_override_pattern", layers)
    kinds = kinds or get.each_layer("layers_block_type", layers)
    return kinds if any(KINDS.get(str(kind)) == NONE for kind in kinds) else []


def _kinds(get: Keys, layers: int) -> list[str]:
    def every(period: int, others: str) -> list[str]:
        return [others if (layer + 1) % period else FULL for layer in range(layers)]

    if named := block_pattern(get, layers) or get.each_layer("layer_types", layers):
        kinds = [KINDS[x] if str(x) in KINDS else refuse(f"{x} layers") for x in named]
        is_mamba = get.raw("mamba_num_heads", "mamba_n_heads")  # transformers calls both linear.
        return [MAMBA if kind == LINEAR and is_mamba else kind for kind in kinds]
    if slides := get.each_layer("hybrid_layer_pattern", layers):
        return [SLIDING if flag else FULL for flag in slides]
    if 0 in get.each_layer("attn_type_list", layers):
        refuse("lightning attention")
    if period := get("full_attention_interval", default=0):
        return every(period, LINEAR)
    if get.raw("attention_chunk_size"):
        has_rope = get.each_layer("no_rope_layers", layers)
        listed = [CHUNKED if flag else FULL for flag in has_rope]
        return listed or every(get("no_rope_layer_interval"), CHUNKED)
    if not get.raw("sliding_window") or get.raw("use_sliding_window") is False:
        return [FULL] * layers
    if period := get("sliding_window_pattern", default=0):
        return every(period, SLIDING)
    first = get("max_window_layers", default=0)
    return [FULL if layer < first else SLIDING for layer in range(layers)]


def mixers(get: Keys, layers: int) -> list[Mixer]:
    if ratios := get.each_layer("compress_ratios", layers):
        return [_compressed(get, Keys({"ratio": x})("ratio", default=1)) for x in ratios]
    indexers = get.each_layer("indexer_types", layers) or [FULL] * layers

    def mixer(kind: str, indexer: str) -> Mixer:
        if kind in (LINEAR, MAMBA, NONE):
            return _linear(get) if kind == LINEAR else _mamba(get) if kind else Mixer({})
        if not get("kv_lora_rank", default=0):
            return _grouped(get, kind)
        return _latent(get, indexer == FULL) if kind == FULL else refuse("windowed latent layers")

    return list(map(mixer, _kinds(get, layers), indexers))
