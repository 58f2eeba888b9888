"""Where to cut a step in two, and attention metadata for each half.

vLLM's own micro-batch metadata is not used: it always cuts in the middle, and allocates tensors
that a replayed graph would not see.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from afdserve.vllm_plugin.attention.micro_batches import Halves
from afdserve.vllm_plugin.compat import moved
from afdserve.vllm_plugin.devices import support_for


def choose_cut(query_lens: np.ndarray, *, whole_requests: bool) -> int | None:
    """The token at which the second half begins, or None if a half would be empty.

    A cut that would leave a request a single token on either side moves to that request's
    edge, because back ends take such a request for a decode and want those first.
    """
    edges = np.concatenate([[0], np.cumsum(query_lens)])
    middle = int(edges[-1]) // 2
    inner = edges[1:-1]
    nearest = int(inner[np.abs(inner - middle).argmin()]) if len(inner) else None
    if whole_requests or np.abs(edges - middle).min() <= 1:
        return nearest
    return middle


def reads_ahead(
    cut: int, query_lens: np.ndarray, computed: np.ndarray, blocks: np.ndarray, block_size: int
) -> bool:
    """Whether the first half would read cache blocks that the second half has yet to write.

    The prefix cache offers a block as soon as it is scheduled to be filled, so a request can share
    one that another fills in the same step. A shared block is full, and at one place in both rows.
    """
    starts = np.cumsum(query_lens) - query_lens
    first = (computed + np.clip(cut - starts, 0, query_lens)) // block_size
    stop = (computed + query_lens) // block_size
    for writer in np.flatnonzero(first < stop):
        readers = min(int((starts < cut).sum()), writer)
        places = np.arange(first[writer], stop[writer])
        cached = places < computed[:readers, None] // block_size
        if (cached & (blocks[:readers, places] == blocks[writer, places])).any():
            return True
    return False


def _half(
    common: CommonAttentionMetadata, tokens: range, requests: slice, starts_buffer: torch.Tensor
) -> CommonAttentionMetadata:
    edges = slice(requests.start, requests.stop + 1)
    starts_cpu = (common.query_start_loc_cpu[edges] - tokens.start).clamp_(0, len(tokens))
    starts = starts_buffer[: len(starts_cpu)]
    torch.sub(common.query_start_loc[edges], tokens.start, out=starts).clamp_(0, len(tokens))
    beyond = max(int(common.query_start_loc_cpu[requests.stop]) - tokens.stop, 0)

    def lengths(values: torch.Tensor) -> torch.Tensor:
        """The last request must not attend to its tokens that are in the next half."""
        part = values[requests]
        if beyond:
            part = part.clone()
            part[-1] -= beyond
        return part

    def each(names: tuple[str, ...], change: Callable[[Any], Any]) -> dict[str, Any]:
        present = {name: getattr(common, name, None) for name in names}
        return {name: change(value) for name, value in present.items() if value is not None}

    def renumbered(by_request: dict[int, Any]) -> dict[int, Any] | None:
        own = range(requests.start, requests.stop)
        return {row - own.start: value for row, value in by_request.items() if row in own} or None

    return common.replace(
        query_start_loc=starts,
        query_start_loc_cpu=starts_cpu,
        num_reqs=len(starts_cpu) - 1,
        num_actual_tokens=len(tokens),
        max_query_len=int(starts_cpu.diff().max()),
        **each(moved.LENGTH_FIELDS, lengths),
        **each(moved.REQUEST_FIELDS, lambda values: values[requests]),
        **each(moved.REQUEST_MAPS, renumbered),
        **each(moved.CACHE_FIELDS, lambda values: None),
        **each(("slot_mapping", "positions"), lambda values: values[tokens.start : tokens.stop]),
    )


class SplitBuilder:
    """Stands in for an attention group's metadata builder during a split step.

    Each half has a real builder and a buffer of its own, since graphs read them in place.
    """

    supports_update_block_table = False

    def __init__(self, builders: list[Any], max_requests: int, device: torch.device) -> None:
        self.cut = 0
        self._builders, self._support = builders, support_for(device.type)
        self._starts = [
            torch.zeros(max_requests + 1, dtype=torch.int32, device=device) for _ in builders
        ]

    def _halves(
        self, common: CommonAttentionMetadata, builds: Sequence[Callable[..., Any]]
    ) -> Halves:
        edges = common.query_start_loc_cpu.numpy()
        tokens = range(self.cut), range(self.cut, common.num_actual_tokens)
        requests = (
            slice(0, int(np.searchsorted(edges, self.cut, "left"))),
            slice(int(np.searchsorted(edges, self.cut, "right")) - 1, common.num_reqs),
        )
        first, second = (
            self._support.build_half(build, _half(common, own, rows, starts), own, rows)
            for build, starts, own, rows in zip(builds, self._starts, tokens, requests, strict=True)
        )
        return Halves(self.cut, (first, second))

    def build(self, common_prefix_len: int, common_attn_metadata: Any) -> Halves:
        builds = [functools.partial(builder.build, 0) for builder in self._builders]
        return self._halves(common_attn_metadata, builds)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Halves:
        builds = [builder.build_for_cudagraph_capture for builder in self._builders]
        return self._halves(common_attn_metadata, builds)
