"""On one GPU, the doctor judges the layout that `afd serve` would choose."""

import json
from types import SimpleNamespace

import pytest

from afdserve import cli, doctor
from afdserve.backends.devices import Accelerators
from afdserve.backends.hardware import Hardware
from afdserve.bench.defaults import GPU_MODEL
from afdserve.cli import doctor as command
from afdserve.launch.checkpoint import Checkpoint
from afdserve.plan import memory

GIB = 1 << 30


@pytest.mark.parametrize(
    ("card", "host", "says", "status"),
    [
        (80, 8, "all on the GPU", 0),
        (16, 128, "experts in host memory", 0),
        (24, 56, "but for 4 layers on the GPU", 0),
        (16, 16, "GiB of host memory", 1),
    ],
)
def test_a_model_of_57_gib(monkeypatch, tmp_path, capsys, card, host, says, status):
    (tmp_path / "config.json").write_text(json.dumps(GPU_MODEL))
    listed = Checkpoint("a/b", tmp_path, GPU_MODEL, weights={"all": 57 * GIB}, hub=object())
    sizes = {0: card * GIB, "cpu": host * GIB}
    unread = [listed]
    monkeypatch.setattr(doctor, "read_checkpoint", lambda model: unread.pop())
    for module in (doctor, command):
        monkeypatch.setattr(module, "find_accelerators", lambda: Accelerators("gpu", 1))
    for module in (doctor, memory):
        monkeypatch.setattr(module, "hardware", lambda x, found: Hardware("", sizes[x], sizes[x]))
    free = SimpleNamespace(available=host * GIB)
    monkeypatch.setattr(memory, "psutil", SimpleNamespace(virtual_memory=lambda: free))
    monkeypatch.setattr(memory, "memory_quota", lambda: host * GIB)
    monkeypatch.setattr(doctor, "check_free", lambda endpoint, flag: None)
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    assert cli.main(["doctor", "a/b", "--json"]) == status
    findings = json.loads(capsys.readouterr().out)["findings"]
    (layout,) = [x["text"] for x in findings if x["subject"] == "layout"]
    assert says in layout
