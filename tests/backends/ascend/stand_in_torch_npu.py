"""A CPU stand-in for the parts of torch_npu that the Ascend path calls. It is not torch_npu.

Each operator does what torch_npu's documentation says, and refuses what that forbids. Whatever the
documentation leaves undefined is NaN here.
"""

import types

import torch
import torch.distributed as dist


def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    quant_mode=-1,
    active_expert_range=(),
):
    first, stop = active_expert_range
    picks = expert_idx.flatten()
    assert picks.dtype == torch.int32 and picks.min() >= 0 and picks.max() < expert_num
    assert 0 <= first < stop <= expert_num and active_num in (-1, 0, len(picks))
    assert (expert_tokens_num_type, expert_tokens_num_flag, quant_mode) == (1, True, -1)
    active = ((picks >= first) & (picks < stop)).nonzero()[:, 0]
    order = active[picks[active].argsort(stable=True)]
    rows = x.new_full((len(picks), x.shape[1]), torch.nan)
    rows[: len(order)] = x[order // expert_idx.shape[1]]
    row_of_pick = torch.full_like(picks, -1)
    row_of_pick[order] = torch.arange(len(order), dtype=torch.int32)
    counts = picks.bincount(minlength=expert_num)[first:stop]
    return rows, row_of_pick, counts, torch.full((len(picks),), torch.nan)


def npu_grouped_matmul(
    x, weight, *, bias=None, group_list=None, split_item=0, group_type=None, group_list_type=0
):
    (rows,), (matrices,) = x, weight
    assert (split_item, group_type) == (2, 0) and rows.dtype == matrices.dtype
    assert group_list.dtype == torch.int64 and len(group_list) == len(matrices)
    assert group_list_type == 0 or len(group_list) > 1
    if bias is not None:
        assert bias[0].dtype == (torch.float16 if rows.dtype == torch.float16 else torch.float32)
    stops = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    out = rows.new_full((len(rows), matrices.shape[2]), torch.nan)
    for group, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        product = rows[start:stop].float() @ matrices[group].float()
        out[start:stop] = product if bias is None else product + bias[0][group]
    return [out]


def npu_swiglu(self, dim=-1):
    gate, up = self.chunk(2, dim)
    return gate * gate.sigmoid() * up


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    assert sorted_indices.min() >= 0 and probs.dtype == permuted_tokens.dtype
    picked = permuted_tokens[sorted_indices].view(*probs.shape, -1)
    return (picked.float() * probs[:, :, None]).sum(1).to(permuted_tokens.dtype)


class ProcessGroupHCCL:
    """Moves the bytes with Gloo, and records how it was ended."""

    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id")

    def __init__(self, store, rank, size, options):
        self.options, self.calls = options, []
        gloo = dist.ProcessGroupGloo._Options()
        gloo._timeout = options._timeout
        gloo._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        self._gloo = dist.ProcessGroupGloo(store, rank, size, gloo)
        self.send, self.recv = self._gloo.send, self._gloo.recv

    def clear_workmeta_list(self):
        self.calls.append("clear_workmeta_list")

    def abort_hccl_comm(self, reason):
        self.calls.append("abort_hccl_comm")


DEVICE_CALLS = "set_device", "empty_cache", "current_stream", "set_stream"
MODULES = {
    "torch_npu": {
        "npu": types.SimpleNamespace(**dict.fromkeys(DEVICE_CALLS, lambda *arguments: None)),
        **{name: value for name, value in globals().items() if name.startswith("npu_")},
    },
    "torch_npu._C._distributed_c10d": {"ProcessGroupHCCL": ProcessGroupHCCL},
}
