"""The doctor's view of the host, with stand-ins for NVML, sysfs and the limits."""

import json
import os
import resource

import pynvml
import pytest

from afdserve import cli
from afdserve.backends import devices
from afdserve.doctor import Needs, gpus, host
from afdserve.ports import free_ports

UNLIMITED = resource.RLIM_INFINITY


def levels(findings, subject):
    return [(x.level, x.text) for x in findings if x.subject == subject]


def only(findings, subject):
    (found,) = levels(findings, subject)
    return found


@pytest.fixture
def cards(monkeypatch):
    """Four cards in two islands, of which the last three are visible. Its value is their modes."""
    modes = [pynvml.NVML_COMPUTEMODE_DEFAULT] * 4
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,GPU-3")
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": lambda uuid: int(uuid[-1]),
        "nvmlDeviceGetComputeMode": modes.__getitem__,
        "nvmlDeviceGetP2PStatus": lambda one, other, kind: int(one // 2 != other // 2),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return modes


def on_gpus(attention, ffn, **config):
    return gpus.check_gpus(Needs("gpu", attention, ffn), 3, config)


def test_peer_access_is_asked_of_the_pairs_that_talk(cards):
    assert only(on_gpus([1], [2]), "peers")[0] == "ok"
    level, text = only(on_gpus([0, 1], [2]), "peers")
    assert level == "warning" and "GPU 2 has no peer access to GPU 0 (1 of 2 pairs)" in text
    assert levels(on_gpus([0], [0, "cpu"]), "peers") == []


@pytest.mark.parametrize(
    ("mode", "ffn", "level"),
    [("DEFAULT", 0, "ok"), ("EXCLUSIVE_PROCESS", "cpu", "ok"), ("EXCLUSIVE_PROCESS", 0, "problem"),
     ("PROHIBITED", "cpu", "problem")],
)  # fmt: skip
def test_the_compute_mode_must_admit_the_ranks(cards, mode, ffn, level):
    cards[1] = getattr(pynvml, f"NVML_COMPUTEMODE_{mode}")
    found = only(on_gpus([0], [ffn]), "gpu-mode")
    assert found[0] == level and mode.lower().replace("_", "-") in found[1]


def test_a_missing_toolkit_stops_sparse_attention_and_limits_the_rest(cards, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "none"))
    assert only(on_gpus([0], [1]), "compiler")[0] == "warning"
    assert only(on_gpus([0], [1], index_topk=2048), "compiler")[0] == "problem"
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    assert "no nvcc on PATH" in only(on_gpus([0], [1], index_topk=2048), "compiler")[1]
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert only(on_gpus([0], [1], index_topk=2048), "compiler")[0] == "ok"


def test_a_gpu_needs_a_c_compiler_and_a_cpu_wants_one(monkeypatch):
    monkeypatch.setenv("CC", "absent-cc -O2")
    assert only(host.check_host(Needs("gpu", [0])), "compiler")[0] == "problem"
    assert only(host.check_host(Needs("cpu", ["cpu"])), "compiler")[0] == "warning"


@pytest.mark.parametrize(("quota", "level"), [(None, "ok"), (2.5, "ok"), (1.5, "warning")])
def test_the_quota_must_give_each_rank_a_core(monkeypatch, quota, level):
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    assert only(host.check_host(Needs("cpu", ["cpu"], ["cpu"])), "quotas")[0] == level


@pytest.mark.parametrize(
    ("listed", "locked", "rdma", "memlock"),
    [
        ({}, 65536, "ok", "ok"),
        ({"mlx5_0": "no port is active"}, 65536, "warning", "ok"),
        ({"mlx5_0": "no port is active", "mlx5_1": None}, 65536, "ok", "warning"),
        ({"mlx5_0": None}, UNLIMITED, "ok", "ok"),
    ],
)
def test_rdma_needs_a_usable_device_and_locked_memory(monkeypatch, listed, locked, rdma, memlock):
    monkeypatch.setattr(host.rdma, "devices", lambda: listed)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (locked, locked))
    findings = host.check_host(Needs("cpu"))
    assert (only(findings, "rdma")[0], only(findings, "memlock")[0]) == (rdma, memlock)


@pytest.mark.parametrize(("hard", "level"), [(1024, "warning"), (524288, "ok")])
def test_only_the_hard_limit_on_descriptors_counts(monkeypatch, hard, level):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, hard))
    assert only(host.check_host(Needs("cpu")), "descriptors")[0] == level


def test_a_driver_that_fails_is_one_problem_among_the_findings(monkeypatch, tmp_path, capsys):
    def init():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", init)
    monkeypatch.setattr(devices, "DRIVER_NODE", tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    port = free_ports(2)
    assert cli.main(f"doctor --json --port {port} --afd-port {port + 1}".split()) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["version"] == 1
    assert [x["subject"] for x in report["findings"] if x["level"] == "problem"] == ["devices"]
    assert {"quotas", "descriptors", "rdma", "memlock"} < {x["subject"] for x in report["findings"]}
