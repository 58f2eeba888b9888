import json

import numpy
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from afdserve import cli
from afdserve.backends import devices
from afdserve.backends.devices import Accelerators
from afdserve.config import parse_config
from afdserve.launch import serve

CONFIG = {"hidden_size": 64, "num_experts": 16}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """The folder `M`, in a working directory from which there is no way to the hub."""
    folder = tmp_path / "here/M"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file({"w": numpy.zeros(250, "float32")}, folder / "model.safetensors")
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def plan(monkeypatch):
    def planned(line, gpus=0):
        found, plans = Accelerators("gpu" if gpus else "cpu", gpus), []
        monkeypatch.setattr(devices, "find_accelerators", lambda: found)
        monkeypatch.setattr(serve, "serve", lambda deployment: plans.append(deployment) or 0)
        words = ["serve", "M", *line.split()] if isinstance(line, str) else line
        assert cli.main(words) == 0
        return plans[0]

    return planned


@pytest.fixture
def refusal(capsys):
    """`refusal(line)` is the one line with which that command ends."""

    def refused(line):
        assert cli.main(line.split()) == 2
        (error,) = [text for text in capsys.readouterr().err.splitlines() if "[afd]" not in text]
        assert error.startswith("afd: error: ")
        return error

    return refused


def value(launch, flag):
    return launch.command[launch.command.index(flag) + 1]


def settings(launch):
    return parse_config(json.loads(value(launch, "--additional-config"))["afd"])
