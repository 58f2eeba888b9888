import argparse
import json
import socket
import subprocess
import sys

import pytest

from afdserve import doctor
from afdserve.backends import hardware
from afdserve.backends.devices import Accelerators
from afdserve.backends.hardware import Hardware
from afdserve.cli import doctor as doctor_command
from afdserve.doctor import GIB, Needs, sources
from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import Checkpoint
from afdserve.ports import free_ports


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(doctor, "find_accelerators", lambda: Accelerators("gpu", 2))
    monkeypatch.setattr(hardware, "_gpu", lambda index: Hardware("a card", 40 * GIB))


@pytest.fixture
def hub(serve, monkeypatch):
    """A hub with no data set. Its value is the paths asked for."""
    asked = []

    def answer(path, body):
        asked.append(path)
        return 404, {}

    monkeypatch.setenv("HF_ENDPOINT", serve(answer) + "/")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    return asked


def problems(*arguments, **needs):
    findings = doctor.examine(Needs(*arguments, **needs))
    return {finding.subject: finding.text for finding in findings if finding.level == "problem"}


def command(*arguments):
    parser = argparse.ArgumentParser()
    doctor_command.add_arguments(parser)
    return doctor_command.run(parser.parse_args(arguments), [])


def test_all_problems_are_listed_at_once_with_their_fixes(two_gpus, monkeypatch, closed_url):
    monkeypatch.setenv("HF_ENDPOINT", closed_url)
    monkeypatch.delenv("HF_HUB_OFFLINE")
    for module in (doctor, hardware):
        monkeypatch.setattr(module, "installed", lambda *names: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [(taken.getsockname()[1], "--afd-port")]
        found = problems("gpu", [0] * 41, [2], ports=ports, model="a/big", gsm8k_samples=7)
    fixes = {
        "versions": "Install vllm==", "ports": "--afd-port", "model": "a downloaded copy",
        "memory": "spread the ranks", "devices": "Repeat an index", "lm-eval": ".[e2e]",
        "data": "AFD_GSM8K_DIR", "HF_ENDPOINT": closed_url,
    }  # fmt: skip
    assert found.keys() == fixes.keys()
    assert [subject for subject, fix in fixes.items() if fix not in found[subject]] == []


def test_memory_is_judged_from_the_weights_before_they_are_downloaded(
    two_gpus, monkeypatch, tmp_path
):
    listed = Checkpoint("a/big", tmp_path, weights={"a": 30 * GIB, "b": 30 * GIB}, hub=object())
    monkeypatch.setattr(doctor, "read_checkpoint", lambda model: listed)
    assert problems("gpu", [0], [0, 1], [0, 1], model="a/big") == {}
    assert "Device 1 needs at least 55.0" in problems("gpu", [0], [1], model="a/big")["memory"]
    assert "at least 61.0" in problems("gpu", unsplit=[0], model="a/big")["memory"]
    assert "memory" in problems("gpu", [0], [0, 1], model="a/big", dtype="float32")


def test_a_hub_that_answers_may_still_lack_the_data(hub):
    found = problems("cpu", gsm8k_samples=7)
    assert "404" in found["data"] and "HF_ENDPOINT" not in found


def test_the_hub_is_left_alone_when_nothing_needs_it(hub, model_dir, monkeypatch):
    assert problems("cpu", ["cpu"]) == {}
    monkeypatch.setattr(sources, "DEFAULT_HUB", doctor.Hub().url)
    monkeypatch.delenv("HF_ENDPOINT")
    assert problems("cpu", model=str(model_dir)) == {}
    assert hub == []


def test_an_unreachable_endpoint_is_a_problem_even_with_local_files(
    model_dir, closed_url, monkeypatch
):
    monkeypatch.setenv("HF_ENDPOINT", closed_url)
    assert problems("cpu", model=str(model_dir)) == {}, "HF_HUB_OFFLINE excuses it"
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert list(problems("cpu", model=str(model_dir))) == ["HF_ENDPOINT"]


def test_a_checkpoint_that_lacks_a_shard_is_not_a_model(model_dir):
    index = {"weight_map": {"a": "model.safetensors", "b": "second.safetensors"}}
    (model_dir / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "second.safetensors is missing" in problems("cpu", model=str(model_dir))["model"]


def test_a_dense_or_damaged_config_and_a_port_wanted_twice_are_found(model_dir):
    (model_dir / "config.json").write_text('{"hidden_size": 64}')
    assert "names no experts" in problems("cpu", model=str(model_dir))["model"]
    (model_dir / "config.json").write_text("{")
    port = free_ports()
    found = problems("cpu", model=str(model_dir), ports=[(port, "--port"), (port, "--afd-port")])
    assert "Cannot read" in found["model"] and "both want" in found["ports"]


def test_what_afd_serve_would_refuse_is_a_problem(two_gpus, model_dir):
    config = {"num_experts": 2, "quantization_config": {"quant_method": "bitsandbytes"}}
    (model_dir / "config.json").write_text(json.dumps(config))
    assert problems("gpu", [0], [1], model=str(model_dir)) == {}
    assert "bitsandbytes" in problems("gpu", [0], ["cpu"], model=str(model_dir))["model"]
    assert "2 experts" in problems("gpu", [0], [1, 1, 1], model=str(model_dir))["model"]


def test_too_few_samples_and_a_missing_file_are_problems(gsm8k_dir):
    assert "data" not in problems("cpu", gsm8k_samples=9, gsm8k_dir=gsm8k_dir)
    assert "9 samples, and 10" in problems("cpu", gsm8k_samples=10, gsm8k_dir=gsm8k_dir)["data"]
    (gsm8k_dir / "train.jsonl").unlink()
    assert "train.jsonl" in problems("cpu", gsm8k_samples=7, gsm8k_dir=gsm8k_dir)["data"]


def test_versions_name_the_backends_own_stack(monkeypatch, tmp_path):
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text("name=x\nversion=9.0.1\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    npu = doctor.versions("npu")
    assert (npu["CANN"], npu["CAM operators"]) == ("9.0.1", "not used") and "vllm-ascend" in npu
    assert doctor.versions("gpu").keys() - doctor.versions("cpu").keys() == {"CUDA", "NCCL"}


def test_the_command_exits_1_on_a_problem(two_gpus, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "check_free", lambda endpoint, flag: None)
    assert command() == 0
    assert "No problem found" in capsys.readouterr().out
    assert command("--ffn-devices", "5", "--json") == 1
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [one["subject"] for one in findings if one["level"] == "problem"] == ["devices"]


@pytest.mark.parametrize("arguments", [("--ffn-devices", "x"), ("--port", "70000")])
def test_the_command_refuses_bad_flags(arguments):
    with pytest.raises(ConfigError, match=arguments[1]):
        command(*arguments)


def test_the_checks_import_neither_torch_nor_vllm():
    script = (
        "import sys; from afdserve import doctor; "
        "doctor.examine(doctor.Needs('cpu', ['cpu'], model='a/b', gsm8k_samples=7)); "
        "doctor.versions('gpu'); print({'torch', 'vllm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"set()\n"
