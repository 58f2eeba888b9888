"""Finding and choosing devices, with stand-ins for NVML and the container."""

import os

import psutil
import pynvml
import pytest

from afdserve.backends import devices, limits
from afdserve.backends.devices import Accelerators
from afdserve.config import parse_config
from afdserve.errors import ConfigError
from afdserve.launch import ffn


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})


@pytest.fixture
def no_library(monkeypatch, tmp_path):
    def init():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", init)
    monkeypatch.setattr(devices, "DRIVER_NODE", tmp_path / "nvidiactl")


def test_a_gpu_whose_libraries_are_not_found_is_not_taken_for_none(no_library):
    assert devices.find_accelerators() == ("cpu", 0)
    devices.DRIVER_NODE.touch()
    with pytest.raises(ConfigError, match=r"Shared Library Not Found.*LD_LIBRARY_PATH"):
        devices.find_accelerators()


@pytest.mark.parametrize("variable", [{"AFD_FORCE_CPU": "1"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_a_gpu_that_is_not_wanted_need_not_work(no_library, variable):
    devices.DRIVER_NODE.touch()
    os.environ.update(variable)
    assert devices.find_accelerators() == ("cpu", 0)


@pytest.fixture
def rank_on(monkeypatch):
    """`rank_on(device, found)` starts an FFN rank, and is the device that it would open."""

    def start(device, found):
        opened = []
        monkeypatch.setattr(ffn, "find_accelerators", lambda: found)
        monkeypatch.setattr(ffn, "_serve", lambda config, rank, device, *_: opened.append(device))
        monkeypatch.setattr(ffn.signal, "signal", lambda *_: None)
        monkeypatch.setattr(os, "_exit", lambda status: None)
        ffn.run_ffn_rank(parse_config({}), 0, device, None, ["s3://bucket/model"])
        return opened[0]

    return start


@pytest.mark.parametrize(
    ("visible", "device", "then"),
    [(None, 0, None), (None, 2, "2,0,1"), ("4, 6,7", 1, "6,4,7"), ("a,b,GPU-c", 2, "GPU-c,a,b")],
)
def test_an_ffn_ranks_card_comes_first_and_its_peers_stay_visible(rank_on, visible, device, then):
    os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert rank_on(device, Accelerators("gpu", 3)) == 0
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == then
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_npus_and_an_order_of_the_users_stay_as_they_are(rank_on):
    os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
    assert rank_on(2, Accelerators("npu", 3)) == 2
    assert os.environ["CUDA_DEVICE_ORDER"] == "FASTEST_FIRST"


@pytest.mark.parametrize("device", [0, "cpu"])
def test_an_ffn_rank_ignores_the_choice_of_a_model_runner(rank_on, device):
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "1"
    rank_on(device, Accelerators("gpu", 1))
    assert "VLLM_USE_V2_MODEL_RUNNER" not in os.environ


@pytest.mark.parametrize(
    ("quota", "alone", "beside"),
    [(None, None, "32"), (16.9, "16", "14"), (0.5, "1", "1"), (48, "32", "32"), (99, None, "32")],
)
def test_threads_keep_within_the_quota(monkeypatch, quota, alone, beside):
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    for is_beside, threads in ((False, alone), (True, beside)):
        environment = devices.cpu_environment(beside_accelerators=is_beside)
        assert environment.get("OMP_NUM_THREADS") == threads
    os.environ["OMP_NUM_THREADS"] = "4"
    assert "OMP_NUM_THREADS" not in devices.cpu_environment(beside_accelerators=True)
