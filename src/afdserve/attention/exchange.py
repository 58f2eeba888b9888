"""An attention rank's side of the exchange: what the forward pass calls."""

import itertools
import time
from collections.abc import Callable

import torch

from afdserve.attention.connections import Connections
from afdserve.attention.resident.residents import Residents
from afdserve.errors import ExchangeError
from afdserve.exchange.lane.base import Lane, Routed, SharedLane
from afdserve.exchange.lane.layout import dtype_of
from afdserve.exchange.transports import shares_lanes
from afdserve.placement import NOBODY


class Exchange(Connections):
    """Construction starts dialling. Then call `connect`, and `compute` for each expert layer."""

    @property
    def may_keep_experts(self) -> bool:
        """After `connect`: whether room for them is given, or `auto` could find a use for some."""
        room, config = self.config.resident_experts, self.config
        by_default = self._has_cpu_rank and self.backend.graphs and shares_lanes(config)
        return room.is_given or (room.is_auto and by_default)

    def own_slice(self, rank: int, ranks: int) -> None:
        """Leave all but a slice of the experts to the other `ranks`, which get the same tokens.

        Call it after `connect`, and before `keep_experts`.
        """
        own, owners = self.placement.slice_of(rank, ranks), self.lanes[0].context.owners
        owners[:, : own.start] = owners[:, own.stop :] = NOBODY

    def keep_experts(self, spare: int | None = None) -> int:
        """Keep experts resident as `resident_experts` says. Call it once, after `connect`.

        `spare` is the device memory that they may take, without which `auto` keeps none. Returns
        the bytes that they do take.
        """
        room = self.config.resident_experts
        if self.may_keep_experts and (spare is not None or room.is_given):
            # A link may have been lost since `connect`.
            self._wait_for_shards(lambda link: link.attached is not None, time.monotonic())
            context = self.lanes[0].context
            self._residents = Residents.keep(room, spare, self.links, self.caller, context)
        return self._residents.bytes if self._residents else 0

    def compute(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        *,
        lane: int = 0,
        rows: range | None = None,
        meanwhile: Callable[[], None] = lambda: None,
        split: bool = False,
    ) -> torch.Tensor:
        """The routed experts' output for `rows` of the batch (default all), and zeros elsewhere.

        `meanwhile` is called exactly once, while the first piece is with the experts. `split` says
        that the other lane carries the step's other half. `Routed` gives the shapes, and `Lane`
        the rule on `check`.
        """
        if not 0 <= layer < len(self.identity.layers):
            raise ExchangeError(f"There is no expert layer {layer} of {len(self.identity.layers)}.")
        rows = range(len(hidden)) if rows is None else rows
        ids, weights = ids.to(torch.int32).contiguous(), weights.float().contiguous()
        batch = Routed(hidden.contiguous(), ids, weights, split)
        out = (torch.empty_like if len(rows) == len(hidden) else torch.zeros_like)(batch.hidden)
        through = self.lanes[lane]
        if not rows:
            meanwhile()
        for start in range(rows.start, rows.stop, self.lane_tokens):
            piece = range(start, min(start + self.lane_tokens, rows.stop))
            resident = self._dispatch(through, layer, batch, piece)
            if start == rows.start:
                meanwhile()
            through.combine(answer := out[piece.start : piece.stop])
            if resident is not None:
                answer += resident
        return out

    def _dispatch(self, lane: Lane, layer: int, batch: Routed, rows: range) -> torch.Tensor | None:
        """Returns the sum over the picks that this rank computes itself, if it keeps experts."""
        if self._residents and isinstance(lane, SharedLane):
            return self._residents.dispatch(lane, layer, batch, rows)
        lane.dispatch(layer, batch, rows)
        return None

    def warm_up(self) -> None:
        """Run every kernel on padding alone, so that all are loaded before graphs are captured."""
        if self.rings or not shares_lanes(self.config):
            return
        # Resident experts choose their kernels by size, from ranges that each hold a power of two.
        powers = range(self.lane_tokens.bit_length() + 1 if self._residents else 1)
        layers = (self._residents and self._residents.cache.first_layers) or [0]
        for tokens in {min(1 << power, self.lane_tokens) for power in powers}:
            with self.device:
                hidden = torch.zeros(
                    tokens, self.identity.hidden_size, dtype=dtype_of(self.identity)
                )
                routing = torch.zeros(tokens, self.identity.top_k)
            for layer, (number, lane) in itertools.product(layers, enumerate(self.lanes)):
                lane.set_padding(tokens, 0)
                self.ring()
                self.compute(layer, hidden, routing, routing, lane=number)
                lane.set_padding(0, 0)
        self.ring()  # A capture cannot wait for copies that began before it.
        self.backend.synchronize()
        self.check()

    def ring(self) -> None:
        """Wake the FFN ranks. A rank on a GPU calls this as each step begins, outside graphs."""
        if self._residents:
            self._residents.end_step()
        self._failover.ring_all()
