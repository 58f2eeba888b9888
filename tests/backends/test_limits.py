from types import SimpleNamespace

import psutil
import pytest

from afdserve.backends import limits

GIB = 1 << 30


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
def test_the_lowest_enclosing_limit_counts(membership, files, wanted, tmp_path, monkeypatch):
    for name, value in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=GIB))
    assert limits.host_memory_limit() == (wanted + 1) * GIB
