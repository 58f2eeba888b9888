"""What the forward pass sees of the experts: post a request, later wait for its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from afdserve.exchange.lane.doorbell import Doorbell
from afdserve.exchange.lane.layout import Mailbox, next_request, rows_needing
from afdserve.placement import shard_experts

CHECK_INTERVAL_S = 0.1


class Lane(ABC):
    """Carries one request at a time. The thread of one micro-batch alternates the two calls."""

    capacity: int
    """The most tokens in one request."""

    @abstractmethod
    def post(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        rows: range,
    ) -> None:
        """Send `rows` (not empty) of a batch without blocking.

        `hidden` is [tokens, hidden_size]; `ids` (int32) and `weights` (float32) are
        [tokens, top_k]. All are contiguous and stay unchanged until `wait` returns. An id
        outside the model's experts contributes nothing.
        """

    @abstractmethod
    def wait(self, out: torch.Tensor) -> None:
        """Fill `out` [len(rows), hidden_size] with the weighted sums of the experts' outputs.

        Blocks the calling thread or only the device's stream, until the answer comes or the
        exchange fails. `Exchange.check` must pass before anything computed from `out` is used.
        """

    def set_padding(self, tokens: int, real: int) -> None:  # noqa: B027
        """Until the next call, a batch of `tokens` rows has only `real` that matter."""


class HostLane(Lane):
    """A mailbox driven by the CPU."""

    def __init__(
        self, box: Mailbox, shards: int, notify: Callable[[], None], check: Callable[[], None]
    ) -> None:
        self.box, self.capacity, self.doorbell = box, box.tokens, Doorbell()
        self._notify, self._check = notify, check
        cpu = torch.device("cpu")
        self._ids, self._weights = box.routing(cpu)
        self._hidden, *self._answers = box.matrices(cpu)
        self._shards = [shard_experts(s, shards, box.identity.experts) for s in range(shards)]

    def post(
        self,
        layer: int,
        hidden: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        rows: range,
    ) -> None:
        count, part = len(rows), slice(rows.start, rows.stop)
        self._hidden[:count] = hidden[part]
        self._ids[:count] = ids[part]
        self._weights[:count] = weights[part]
        self.box.request[0] = next_request(self.box.request[0], layer, count)
        self._notify()

    def wait(self, out: torch.Tensor) -> None:
        count, request = len(out), self.box.request[0]
        ids = self._ids.numpy()[:count]
        total: torch.Tensor | None = None
        for shard, experts in enumerate(self._shards):
            while (slot := self.box.answering_slot(shard, request)) is None:
                self._check()
                self.doorbell.wait(CHECK_INTERVAL_S)
            answer = self._answers[slot][:count]
            defined = rows_needing(experts, ids)
            if not defined.all():
                answer = torch.where(torch.from_numpy(defined[:, None]), answer, 0)
            total = answer if total is None else total.float() + answer
        assert total is not None
        out.copy_(total)
