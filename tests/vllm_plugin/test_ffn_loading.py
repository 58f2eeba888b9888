"""A real FFN rank as it loads: the memory that it takes, and what it says of faulty files."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from afdserve.errors import ERROR_PREFIX
from afdserve.vllm_plugin.command_lines import AFD
from tests.e2e.checkpoints import model_config, write_checkpoint
from tests.integration import variants
from tests.integration.servers import START_TIMEOUT_S, Servers
from tests.integration.test_resident import host_copies
from tests.quantised import checkpoints
from tests.quantised.writers import LAYOUTS
from tests.toy import eventually

pytestmark = pytest.mark.engine
EXPERT_BYTES = 256 << 20
FEW = 2


def start(servers, model, *flags, program=AFD):
    where = ["--afd-port", servers.afd_port, "--dtype", "bfloat16", "--max-model-len", 256]
    return servers.start("afd ffn", [*program, "ffn", model, *where, *flags])


def wait_until_ready(servers):
    servers.wait(lambda: [x for x in servers.status().of("ffn") if x["state"] == "ready"])


def peak_bytes(model, room):
    """Mapped files and shared memory count too."""
    with Servers() as servers:
        rank = start(servers, model, "--resident-experts", room)
        wait_until_ready(servers)
        status = Path(f"/proc/{rank.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


def grow(model):
    """Repeats the one layer's first expert, and returns the bytes that this adds."""
    with variants.edited(model) as (tensors, config):
        first = {name: x for name, x in tensors.items() if ".experts.0." in name}
        size = sum(x.nbytes for name, x in first.items() if not name.endswith(("bias", "g_idx")))
        count = EXPERT_BYTES // size
        for expert in range(FEW, count):
            tensors |= {
                k.replace("experts.0", f"experts.{expert}"): v.clone() for k, v in first.items()
            }
        tensors["model.layers.0.mlp.gate.weight"] = torch.zeros(count, config["hidden_size"])
        config.update({key: count for key in config if key.endswith("_experts")})
    return (count - FEW) * size


@pytest.mark.parametrize(
    ("layout", "room"),
    [
        ("gptq", "20%"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("fp8_block", "0"), ("awq", "20%"), ("modelopt_nvfp4", "20%")]
        ),
    ],
)
def test_a_ranks_peak_is_its_packed_experts_and_a_fixed_part(tmp_path, monkeypatch, layout, room):
    """With one layer in one file, so that holding either twice would show."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(FEW))  # The fixed part has an expert for each thread.
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 1}
    config = model_config("qwen3_moe", **sizes, num_experts=FEW, num_experts_per_tok=FEW)
    writer, settings = LAYOUTS[layout]
    original = write_checkpoint(config, tmp_path / "twin")
    model, _ = checkpoints.quantised(original, settings, lambda x: ".experts." in x and writer)
    fixed = peak_bytes(model, room)
    added = grow(model)
    ratio = (peak_bytes(model, room) - fixed) / added
    print(f"RESULT {layout}: {ratio:.3f} times the experts, and {fixed / 2**20:.0f} MiB")
    assert 0.7 < ratio <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["twin", "model"])
def test_a_shard_on_a_host_with_several_nodes_lies_in_a_host_copy(tmp_path, kind):
    model = getattr(checkpoints.make("awq", tmp_path), kind)
    two_nodes = (
        "import sys, types; from afdserve.vllm_plugin.ffn import engine; import afdserve.cli\n"
        "engine.numa = types.SimpleNamespace(nodes=lambda: [0, 1]); sys.exit(afdserve.cli.main())"
    )
    with Servers() as servers:
        program = [sys.executable, "-c", two_nodes]
        rank = start(servers, model, "--ffn", 2, "--rank", 0, program=program)
        wait_until_ready(servers)
        assert len(host_copies(rank.process.pid)) == 1


def _reshaped(part, change):
    def spoil(tensors, path):
        name = next(name for name in sorted(tensors) if part in name)
        save_file(tensors | {name: change(tensors[name]).contiguous()}, path)

    return spoil


FAULTS = {
    "truncated": (lambda _, path: path.write_bytes(path.read_bytes()[:-999]), "is cut short"),
    "missing": (lambda _, path: path.unlink(), "missing|No such file"),
    "short expert": (_reshaped("experts.3.gate_proj", lambda x: x[:-8]), "experts.3.gate_proj"),
    "wide expert": (_reshaped("experts.3.down_proj", lambda x: x.repeat(1, 2)), "3.down_proj"),
    "dense": (_reshaped("o_proj", lambda x: x[:-8]), "o_proj"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["twin", "model"])
def test_a_faulty_file_is_one_line_that_names_it(tmp_path, kind, fault):
    model, (spoil, cause) = getattr(checkpoints.make("awq", tmp_path), kind), FAULTS[fault]
    with variants.edited(model) as (tensors, _):
        second = {name: tensors.pop(name) for name in list(tensors) if ".layers.1." in name}
    save_file(second, model / "second.safetensors")
    shutil.move(model / "model.safetensors", model / "first.safetensors")
    files = dict.fromkeys(tensors, "first.safetensors") | dict.fromkeys(
        second, "second.safetensors"
    )
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    spoil(second, model / "second.safetensors")
    with Servers() as servers:
        rank = start(servers, model)
        eventually(lambda: not rank.alive, START_TIMEOUT_S)
    (line,) = [line for line in servers.lines if ERROR_PREFIX in line]
    assert "second.safetensors" in line and re.search(cause, line)
    assert not servers.logged("Traceback")
