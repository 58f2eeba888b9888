"""The limits of this host or container, its RDMA devices and its C compiler."""

import os
import resource
import shutil
from collections.abc import Iterator

from afdserve.backends.limits import cpu_quota, memory_quota, usable_cores
from afdserve.config import GIB, ConnectorSettings
from afdserve.doctor.findings import Finding, Needs
from afdserve.exchange.transports.network import rdma

DESCRIPTORS_PER_LANE = 9
"""The most that an FFN rank holds for a tenant with one lane."""


def _check_quotas(needs: Needs) -> Finding:
    quota, ranks = cpu_quota(), len(needs.attention) + len(needs.ffn)
    text = "no CPU quota" if quota is None else f"a CPU quota of {quota:g}"
    text = f"{text}; usable: {usable_cores()} cores and {memory_quota() / GIB:.1f} GiB"
    if quota is not None and quota < ranks:
        text = (
            f"The CPU quota is {quota:g} cores, and each of {ranks} ranks keeps one busy, so all "
            f"will be paused. Raise the quota to {ranks} or more, or remove it."
        )
        return Finding("quotas", "warning", text)
    return Finding("quotas", "ok", text)


def _check_descriptors() -> Finding:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # A rank raises its soft limit to this.
    wanted = DESCRIPTORS_PER_LANE * ConnectorSettings().max_lanes
    if hard == resource.RLIM_INFINITY or hard >= wanted:
        return Finding("descriptors", "ok", f"up to {hard} open files")
    text = (
        f"With at most {hard} open files, an FFN rank may run out at "
        f"{hard // DESCRIPTORS_PER_LANE} tenants. Raise `ulimit -Hn` to {wanted} or more."
    )
    return Finding("descriptors", "warning", text)


def _check_rdma() -> Iterator[Finding]:
    devices = rdma.devices()
    if usable := [name for name, problem in devices.items() if problem is None]:
        yield Finding("rdma", "ok", f"usable: {', '.join(usable)}")
    elif devices:
        name, problem = next(iter(devices.items()))
        text = (
            f"No RDMA device is usable ({name}: {problem}), so hosts will talk by TCP. Bring a "
            "port up, and give the container /dev/infiniband."
        )
        yield Finding("rdma", "warning", text)
    else:
        yield Finding("rdma", "ok", "no device, so hosts will talk by TCP")
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        yield Finding("memlock", "ok", "locked memory is unlimited")
    elif usable and limit < ConnectorSettings().max_lane_mib << 20:
        text = (
            f"RDMA locks the lanes in memory, and the limit is {limit >> 10} KiB. Set `ulimit -l "
            "unlimited`, unless the ranks have the capability IPC_LOCK."
        )
        yield Finding("memlock", "warning", text)
    else:
        yield Finding("memlock", "ok", f"{limit >> 10} KiB may be locked; only RDMA needs that")


def _check_compiler(*, has_gpu_ranks: bool) -> Finding:
    name = (os.environ.get("CC", "").split() or ["cc"])[0]
    if path := shutil.which(name):
        return Finding("compiler", "ok", f"C: {path}")
    if has_gpu_ranks:
        text = f"There is no {name}, which Triton needs to launch kernels. Install gcc, or set CC."
        return Finding("compiler", "problem", text)
    text = f"There is no {name}, so FFN ranks will be slow. Install gcc, or set CC."
    return Finding("compiler", "warning", text)


def check_host(needs: Needs) -> list[Finding]:
    compiler = _check_compiler(has_gpu_ranks=bool(needs.gpus))
    return [_check_quotas(needs), _check_descriptors(), *_check_rdma(), compiler]
