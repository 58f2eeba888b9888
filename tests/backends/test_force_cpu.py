"""Everything that reads AFD_FORCE_CPU reads it alike."""

import os

import pytest
from vllm import platforms

from afdserve.backends import devices
from afdserve.config import parse_config
from afdserve.errors import ConfigError
from afdserve.launch import ffn
from afdserve.vllm_plugin import choose_platform

NO = ["", "0", "false", "False", "no", " off "]
YES = ["1", "true", "YES", "on", "keep-dtype"]


@pytest.fixture(autouse=True)
def host_with_a_gpu(monkeypatch):
    detectors = {"cuda": lambda: "CudaPlatform", "cpu": lambda: None}
    monkeypatch.setattr(platforms, "builtin_platform_plugins", detectors)
    monkeypatch.setattr(devices, "_gpu_count", lambda: 1)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)


@pytest.mark.parametrize("value", NO + YES)
def test_the_launcher_and_the_platform_agree(value):
    os.environ["AFD_FORCE_CPU"] = value
    assert devices.find_accelerators().backend == ("cpu" if value in YES else "gpu")
    assert (choose_platform() is not None) == (value in YES)


@pytest.mark.parametrize(("value", "then"), [("0", "keep-dtype"), ("true", "true")])
def test_an_ffn_rank_that_was_given_the_cpu_gets_it(value, then, monkeypatch):
    os.environ["AFD_FORCE_CPU"] = value
    monkeypatch.setattr(ffn, "_serve", lambda *_: None)
    monkeypatch.setattr(ffn.signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "_exit", lambda status: None)
    ffn.run_ffn_rank(parse_config({}), 0, "cpu", None, ["s3://bucket/model"])
    assert os.environ["AFD_FORCE_CPU"] == then


def test_nonsense_ends_with_one_line(capsys):
    os.environ["AFD_FORCE_CPU"] = "maybe"
    with pytest.raises(ConfigError, match="AFD_FORCE_CPU is 'maybe'"):
        devices.find_accelerators()
    with pytest.raises(SystemExit, match="2"):
        choose_platform()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("afd: error: AFD_FORCE_CPU is 'maybe'")
