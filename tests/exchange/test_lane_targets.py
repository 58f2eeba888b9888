"""Compiles what StreamLane launches for each generation of card. It needs no GPU."""

import pytest
import torch

from afdserve.backends.cpu import CpuBackend, host
from afdserve.exchange.control.messages import Identity
from afdserve.exchange.lane.base import LaneContext, Routed
from afdserve.exchange.lane.layout import LaneMemory
from afdserve.exchange.lane.stream import StreamLane
from tests.attention.resident.test_kernel_targets import card  # noqa: F401

pytestmark = pytest.mark.slow
IDENTITY = Identity("none", "bfloat16", None, 2048, 128, 8, ("a",))


@pytest.mark.parametrize("shards", [1, 16])
def test_a_lane_compiles_and_moves_its_rows_in_wide_accesses(card, shards, monkeypatch):  # noqa: F811
    monkeypatch.setattr(CpuBackend, "wait_for_value", lambda *_: None)
    backend, owners = host(), torch.zeros(1, IDENTITY.experts, dtype=torch.int32)
    fp8_rows = shards > 1 and backend.early_launch["EARLY"]  # Both are Hopper's.
    memory = LaneMemory.allocate(IDENTITY, 4, shards, backend, range(1, shards), fp8_rows=fp8_rows)
    lane = StreamLane(LaneContext(IDENTITY, backend, 4, shards, owners, None, None), memory)
    hidden, ids = torch.zeros(4, 2048, dtype=torch.bfloat16), torch.zeros(4, 8, dtype=torch.int32)
    lane.dispatch(0, Routed(hidden, ids, ids.float()), range(4))
    lane.combine(hidden)
    rows, _, _, combine = (kernel.asm["ptx"] for kernel in card[1])
    assert "st.global.v4" in rows and "ld.global.v4" in combine
