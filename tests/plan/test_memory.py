"""Where `afd serve` puts a model, on a stand-in for the card and the host."""

import dataclasses
import json
from types import SimpleNamespace

import pytest

from afdserve import cli
from afdserve.backends import devices
from afdserve.backends.hardware import Hardware
from afdserve.bench.defaults import GPU_MODEL
from afdserve.cli import serve as command
from afdserve.config import ALL_LAYERS, parse_config
from afdserve.launch import serve
from afdserve.plan import memory
from afdserve.vllm_plugin.command_lines import flag_value

GIB = 1 << 30
# Its experts take 54 GiB, a layer of them 1.125, its other weights 2.9 and its longest cache 3.75.
MODEL = GPU_MODEL
EIGHT_BITS = {"quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 128}}


@pytest.fixture
def planned(tmp_path, monkeypatch, capfd):
    """The deployment of `afd serve MODEL FLAGS`, or its error."""

    def plan(flags="", *, card=16, host=128, container=1024, cards=1, **changes):
        found, started = devices.Accelerators("gpu", cards), []
        monkeypatch.setattr(devices, "find_accelerators", lambda: found)
        monkeypatch.setattr(memory, "hardware", lambda *_: Hardware("card", 0, card * GIB))
        monkeypatch.setattr(memory, "memory_quota", lambda: container * GIB)
        free = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=host * GIB))
        monkeypatch.setattr(memory, "psutil", free)
        monkeypatch.setattr(serve, "serve", lambda deployment: started.append(deployment) or 0)
        (tmp_path / "config.json").write_text(json.dumps(MODEL | changes))
        cli.main(["serve", str(tmp_path), "--load-format", "dummy", *flags.split()])
        return started[0] if started else capfd.readouterr().err

    return plan


def layout(deployment):
    """The FFN rank's device, and the resident layers, on which both roles must agree."""
    (ffn,) = deployment.ffn.values()
    given = [flag_value(x.command, "--additional-config") for x in (ffn, deployment.attention)]
    (layers,) = {parse_config(json.loads(text)["afd"]).resident_layers for text in given}
    return flag_value(ffn.command, "--device"), layers


@pytest.mark.parametrize(
    ("flags", "machine", "wanted"),
    [
        ("", {}, ("cpu", None)),
        ("", {"card": 80}, ("cpu", ALL_LAYERS)),
        ("--gpu-memory-utilization 0.2", {"card": 80}, ("cpu", None)),
        ("--kv-cache-memory-bytes 20G", {"card": 80}, ("cpu", None)),
        ("--dtype float32", {"card": 80}, ("cpu", None)),
        ("--resident-experts 20%", {"card": 80}, ("cpu", None)),
        ("--resident-experts 0", {"card": 80}, ("cpu", None)),
        ("--enable-dbo", {"card": 80}, ("cpu", None)),
        ("--resident-layers 3", {"card": 80}, ("cpu", 3)),
        ("", {"card": 24, "host": 56}, ("cpu", 4)),
        ("", {"card": 24, "container": 56}, ("cpu", 4)),
        ("--ffn-devices cpu", {"card": 24, "host": 56}, ("cpu", 4)),
        ("--ffn-devices cpu -tp 2", {"card": 24, "cards": 2, "host": 32}, ("cpu", 25)),
        ("--ffn-devices cpu", {"host": 16}, ("cpu", None)),
        ("--ffn-devices cpu", {"card": 80}, ("cpu", None)),
        ("--ffn-devices 0", {"card": 80}, ("0", None)),
        ("--ffn 1", {"card": 80}, ("0", None)),
        ("--attention 2", {"card": 80}, ("0", None)),
        ("", {"card": 80, "cards": 2}, ("1", None)),
        ("", {"card": 80, **EIGHT_BITS}, ("cpu", ALL_LAYERS)),
        ("", EIGHT_BITS, ("0", None)),
    ],
)
def test_experts_go_where_they_fit(planned, flags, machine, wanted):
    assert layout(planned(flags, **machine)) == wanted


@pytest.mark.parametrize(
    ("flags", "machine", "wanted"),
    [
        ("", {}, None),
        ("", {"max_position_embeddings": 262144}, "32768"),
        ("", {"max_position_embeddings": 262144, "card": 80}, None),
        ("--max-model-len 64K", {"max_position_embeddings": 262144}, "64K"),
        ("--max-model-len auto", {"max_position_embeddings": 262144}, "auto"),
    ],
)
def test_a_context_that_nobody_asked_for_yields_to_the_experts(planned, flags, machine, wanted):
    assert flag_value(planned(flags, **machine).attention.command, "--max-model-len") == wanted


@pytest.mark.parametrize(
    ("flags", "machine", "says"),
    [
        ("", {"host": 32}, "lacks 23.5 GiB of host memory"),
        ("--max-model-len 40960", {"card": 8}, "needs 1.8 GiB more than the 7.4"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_the_amount(planned, flags, machine, says):
    assert says in planned(flags, **machine)


@pytest.mark.parametrize(("gib", "layers"), [(8, ALL_LAYERS), (9, None), (0, None)])
def test_a_model_that_cannot_be_sized_goes_by_its_files(planned, monkeypatch, gib, layers):
    def read(model, flags, real=command.read_checkpoint):
        return dataclasses.replace(real(model, flags), weights={"model.safetensors": gib * GIB})

    monkeypatch.setattr(command, "read_checkpoint", read)
    assert layout(planned(max_position_embeddings=None, max_seq_len=4096)) == ("cpu", layers)
