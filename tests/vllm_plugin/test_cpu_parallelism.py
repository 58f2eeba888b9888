"""The portable platform's collectives, and the parallelism that it refuses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from vllm.engine.arg_utils import EngineArgs

from afdserve.errors import ConfigError
from afdserve.vllm_plugin.compat import engine_args
from afdserve.vllm_plugin.cpu.communicator import PortableCommunicator
from tests.conftest import OLDER_VLLM

REFUSED = {
    "--pipeline-parallel-size": {"pipeline_parallel_size": 2},
    "--prefill-context-parallel-size": {"prefill_context_parallel_size": 2},
    "--decode-context-parallel-size": {"decode_context_parallel_size": 2},
    "--enable-eplb": {"enable_eplb": True},
    "--enable-elastic-ep": {"enable_elastic_ep": True},
    "--enable-dbo": {"enable_dbo": True},
    "--ubatch-size": {"ubatch_size": 2},
    "--all2all-backend": {"all2all_backend": "deepep_low_latency"},
    "sequence parallelism": {"compilation_config": {"pass_config": {"enable_sp": True}}}
    if OLDER_VLLM
    else {"enable_hc_sp": True},
    "--enable-expert-parallel": {
        "enable_expert_parallel": True,
        "data_parallel_size": 2,
        "tensor_parallel_size": 2,
    },
}


@pytest.mark.parametrize("setting", REFUSED)
def test_missing_parallelism_is_refused_by_name(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_args, "_on_portable_platform", lambda: True)
    args = EngineArgs(model=str(tmp_path), **REFUSED[setting])
    with pytest.raises(ConfigError, match=f"^The portable CPU platform has no {setting}[^\n]*$"):
        args.create_engine_config()


@pytest.mark.parametrize("sizes", [[3, 1], [2, 2], None])
def test_each_engine_gets_all_tokens_and_then_the_sums_for_its_own(sizes, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, tokens = dist.HashStore(), torch.arange(12.0).view(4, 3)
    own = tokens.split(sizes or 2)

    def engine(rank):
        link = object.__new__(PortableCommunicator)
        link.device_group, link.dist_module = dist.ProcessGroupGloo(store, rank, 2), dist
        link.rank_in_group, link.world_size = rank, 2
        gathered, firsts = link.all_gatherv([own[rank], own[rank][:, :1]], 0, sizes)
        return gathered, firsts, link.reduce_scatterv(gathered * (rank + 1), 0, sizes)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(engine, range(2)))
    torch.testing.assert_close(results, [(tokens, tokens[:, :1], 3 * part) for part in own])
