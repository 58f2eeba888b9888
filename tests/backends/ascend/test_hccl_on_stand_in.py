"""`hccl_group` on a stand-in for torch_npu, whose process group is Gloo underneath."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from afdserve.backends.cpu import CpuBackend
from afdserve.backends.npu import NpuBackend
from afdserve.errors import ConfigError
from afdserve.exchange.transports.collective import groups
from tests.toy import CPU, Deployment, assert_answers


@pytest.fixture
def hccl_group(torch_npu_stand_in):
    return importlib.import_module("afdserve.backends.npu.hccl").hccl_group


def both_ranks(hccl_group):
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        ranks = pool.map(lambda rank: hccl_group(store, rank, CPU, groups.MEET_TIMEOUT), (0, 1))
        return list(ranks)


def test_the_collective_transport_runs_over_it(hccl_group, monkeypatch):
    made = []

    def process_group(backend, store, rank, host, timeout):
        made.append(rank)
        return NpuBackend.process_group(backend, store, rank, host, timeout)

    monkeypatch.setattr(CpuBackend, "process_group", process_group)
    with Deployment(connector="collective", num_ffn_ranks=2) as deployment:
        for rank in range(2):
            deployment.ffn(rank)
        assert_answers(deployment.attention(), 5)
    assert sorted(made) == [0, 0, 1, 1]


def test_a_pair_shares_a_name_that_no_other_has_and_is_no_subgroup(hccl_group):
    options = [group._backend.options for _ in range(2) for group in both_ranks(hccl_group)]
    names = [option.group_id for option in options]
    assert names[0] == names[1] != names[2] == names[3]
    assert all(option.global_ranks_in_group == [] for option in options)


def test_abort_calms_the_watchdog_and_then_destroys_the_communicator(hccl_group):
    group, _ = both_ranks(hccl_group)
    group.abort()
    assert group._backend.calls == ["clear_workmeta_list", "abort_hccl_comm"]


def test_a_rank_table_is_refused(hccl_group, monkeypatch):
    monkeypatch.setenv("RANK_TABLE_FILE", "table.json")
    with pytest.raises(ConfigError, match="RANK_TABLE_FILE"):
        hccl_group(dist.HashStore(), 0, torch.device("cpu"), groups.MEET_TIMEOUT)
