from types import SimpleNamespace

import psutil
import pytest

from afdserve.backends import limits

GIB = 1 << 30
QUOTA, PERIOD = "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership, files):
        for name, value in {"own": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        monkeypatch.setattr(limits, "CGROUPS", tmp_path)
        monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "own")

    return enter


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/pod/app", {"pod/cpu.max": "200000 50000", "pod/app/cpu.max": "800000 100000"}, 4),
        ("4:cpu,cpuacct:/docker/id\n3:cpuset:/", {QUOTA: 50000, PERIOD: 100000}, 0.5),
        ("4:cpu,cpuacct:/", {QUOTA: -1, PERIOD: 100000}, None),
    ],
)
def test_the_quota_of_either_version_of_cgroups(membership, files, cores, container):
    container(membership, files)
    assert limits.cpu_quota() == cores


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {}, 64),
        ("0::/", {"memory.max": 8 * GIB}, 8),
        ("0::/pod/app", {"pod/memory.max": 6 * GIB, "pod/app/memory.max": "max"}, 6),
        ("0::/pod/app", {"other/memory.max": GIB, "pod/app/memory.max": 99 * GIB}, 64),
        ("3:cpu:/x\n2:memory:/docker/id", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
    ],
)
def test_the_lowest_enclosing_limit_counts(membership, files, wanted, container, monkeypatch):
    container(membership, files)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=GIB))
    assert limits.host_memory_limit() == (wanted + 1) * GIB
