"""Paged causal attention on `scaled_dot_product_attention`."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from afdserve.vllm_plugin.choices.combinations import lacks
from afdserve.vllm_plugin.compat.cpu_platform import TokenMajorCache, token_major
from afdserve.vllm_plugin.cpu.finite import finite_prefix
from afdserve.vllm_plugin.cpu.platform import BLOCK_SIZE

SHORT_CONTEXT = 256
"""Decodes up to this length are padded into one call. Beyond it, the copy costs too much."""
LONG_RUN = 4


class Sequence(NamedTuple):
    queries: slice
    length: int
    blocks: torch.Tensor
    pieces: list[slice | torch.Tensor]
    """The same blocks, regrouped so that long runs need no copy. The last one stays last."""


def _pieces(blocks: torch.Tensor) -> list[slice | torch.Tensor]:
    runs = blocks[:-1].tensor_split((blocks[:-1].diff() != 1).nonzero().flatten() + 1)
    rest = [run for run in runs if len(run) < LONG_RUN]
    long = [slice(int(run[0]), int(run[-1]) + 1) for run in runs if len(run) >= LONG_RUN]
    return [*long, torch.cat([*rest, blocks[-1:]])]


class ShortDecodes(NamedTuple):
    tokens: torch.Tensor
    blocks: torch.Tensor
    """Each request's blocks, padded to one length with its first, and flattened."""
    mask: torch.Tensor
    masked: torch.Tensor
    """Which slots of `blocks` the mask hides. They may hold an earlier request's NaN."""
    others: list[Sequence]


def _short_decodes(sequences: list[Sequence], block_size: int) -> ShortDecodes | None:
    short: list[Sequence] = []
    others: list[Sequence] = []
    for sequence in sequences:
        decoding = sequence.queries.stop - sequence.queries.start == 1
        (short if decoding and sequence.length <= SHORT_CONTEXT else others).append(sequence)
    if len(short) < 2:
        return None
    width = max(len(sequence.blocks) for sequence in short)
    blocks = [torch.cat([s.blocks, s.blocks[:1].expand(width - len(s.blocks))]) for s in short]
    mask = torch.arange(width * block_size) < torch.tensor([[s.length] for s in short])
    tokens = torch.tensor([sequence.queries.start for sequence in short])
    masked = (~mask).flatten().nonzero().flatten()
    return ShortDecodes(tokens, torch.cat(blocks), mask[:, None, None], masked, others)


@dataclass
class PagedMetadata:
    sequences: list[Sequence]
    short: ShortDecodes | None
    slot_blocks: torch.Tensor
    slot_offsets: torch.Tensor


class PagedMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedMetadata:
        common, size = common_attn_metadata, self.kv_cache_spec.block_size
        starts, sequences = common.query_start_loc_cpu.tolist(), []
        for index, length in enumerate(common.seq_lens.tolist()):
            if starts[index] < starts[index + 1]:
                blocks = common.block_table_tensor[index, : -(-length // size)].long()
                queries = slice(*starts[index : index + 2])
                sequences.append(Sequence(queries, length, blocks, _pieces(blocks)))
        slots = common.slot_mapping[: common.num_actual_tokens].clamp(min=0)
        return PagedMetadata(
            sequences, _short_decodes(sequences, size), slots // size, slots % size
        )


class PagedSdpa(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        if alibi_slopes is not None:
            raise lacks("ALiBi attention")
        if attn_type != AttentionType.DECODER or any(others.values()):
            raise lacks(f"{' '.join(others) or attn_type} attention")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._window, self._soft_cap, self._sinks = sliding_window, logits_soft_cap, sinks
        self._plain = not logits_soft_cap and sinks is None
        self._owns_cache = kv_sharing_target_layer_name is None

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PagedMetadata | None,
        output: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        kv_cache = token_major(kv_cache)
        if self._owns_cache:
            slots = attn_metadata.slot_blocks, attn_metadata.slot_offsets
            kv_cache[slots] = torch.cat([key, value], dim=-1)[: len(slots[0])]
        size, sequences, short = kv_cache.shape[1], attn_metadata.sequences, attn_metadata.short
        if short and self._plain and (self._window or SHORT_CONTEXT) >= SHORT_CONTEXT:
            count, sequences = len(short.tokens), short.others
            cached = kv_cache.index_select(0, short.blocks).view(count, -1, *kv_cache.shape[2:])
            cached.flatten(0, 1).index_fill_(0, short.masked, 0)
            grouped = query[short.tokens].view(count, self.num_kv_heads, -1, self.head_size)
            keys, values = cached.transpose(1, 2).split(self.head_size, dim=-1)
            out = F.scaled_dot_product_attention(
                grouped, keys, values, short.mask, scale=self.scale
            )
            output[short.tokens] = out.flatten(1, 2)
        for queries, length, blocks, pieces in sequences:
            count = queries.stop - queries.start
            if count == 1 and self._plain and length <= (self._window or length):
                output[queries] = self._decode(query[queries], kv_cache, pieces, -length % size)
                continue
            first = max(length - count + 1 - self._window, 0) if self._window else 0
            skipped = first // size
            pages = kv_cache.index_select(0, blocks[skipped:])
            cached = pages.flatten(0, 1)[first - skipped * size : length - skipped * size]
            keys, values = cached.transpose(0, 1).split(self.head_size, dim=-1)
            output[queries] = self._attend(query[queries], keys, values)
            if count > 1 and 0 < (good := finite_prefix(cached[-count:].transpose(0, 1))) < count:
                prefix, stop = slice(queries.start, queries.start + good), good - count
                output[prefix] = self._attend(query[prefix], keys[:, :stop], values[:, :stop])
        return output

    def _decode(
        self, query: torch.Tensor, kv_cache: torch.Tensor, pieces: list[Any], unused: int
    ) -> torch.Tensor:
        """One token sees its whole context, in any order. The last block has `unused` slots."""
        cached = [kv_cache[piece].flatten(0, 1).transpose(0, 1) for piece in pieces]
        cached[-1] = cached[-1][:, : cached[-1].shape[1] - unused]
        grouped = query.view(self.num_kv_heads, -1, self.head_size)
        if len(cached) == 1:
            keys, values = cached[0][None].split(self.head_size, dim=-1)
            out = F.scaled_dot_product_attention(grouped[None], keys, values, scale=self.scale)
            return out.reshape(query.shape)
        grouped = grouped * self.scale
        scores = torch.cat([grouped @ part[..., : self.head_size].mT for part in cached], dim=-1)
        shares = scores.softmax(-1, torch.float32).to(query.dtype)
        parts = zip(shares.split([part.shape[1] for part in cached], -1), cached, strict=True)
        out = torch.stack([share @ part[..., self.head_size :] for share, part in parts]).sum(0)
        return out.view(query.shape)

    def _attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> torch.Tensor:
        """`query` is [tokens, heads, size], for the last of the [kv_heads, length, size] keys."""
        count, length = len(query), keys.shape[1]
        back = torch.arange(length - count, length)[:, None] - torch.arange(length)
        visible = (back >= 0) & (back < (self._window or length))
        heads = query.transpose(0, 1)
        if self._plain:
            # Told that the mask is the plain triangle, the kernel skips the half above it.
            triangle = count == length <= (self._window or length)
            out = F.scaled_dot_product_attention(
                heads[None], keys[None], values[None], None if triangle else visible,
                is_causal=triangle, scale=self.scale, enable_gqa=True,
            )  # fmt: skip
            return out[0].transpose(0, 1)
        repeat = self.num_heads // self.num_kv_heads
        scores = (heads @ keys.repeat_interleave(repeat, 0).mT).float() * self.scale
        if self._soft_cap:
            scores = torch.tanh(scores / self._soft_cap) * self._soft_cap
        scores = scores.masked_fill(~visible, -torch.inf)
        if self._sinks is not None:
            scores = torch.cat([scores, self._sinks[:, None, None].expand(-1, count, 1)], dim=-1)
        shares = scores.softmax(-1)[..., :length].to(values.dtype)
        return (shares @ values.repeat_interleave(repeat, 0)).transpose(0, 1)


class PagedSdpaBackend(TokenMajorCache, AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedSdpa]:
        return PagedSdpa

    @staticmethod
    def get_builder_cls() -> type[PagedMetadataBuilder]:
        return PagedMetadataBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return BLOCK_SIZE
