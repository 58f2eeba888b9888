"""Launch lines and checkpoints as people have them, on real servers."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from afdserve.vllm_plugin.command_lines import AFD, VLLM
from tests.integration.servers import DBO, SMALL, Servers

pytestmark = [pytest.mark.engine, pytest.mark.slow]
NORM = "model.layers.1.input_layernorm.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"
RECIPES = {
    "DeepEPM2NAFDConnector": (
        {"connector_extra_config": {"payload_format": "fp8_block128_fp32"}},
        ["--enable-ep-weight-filter", "--cpu-distributed-timeout-seconds", 3600, *DBO],
        {"VLLM_USE_V2_MODEL_RUNNER": "1"},
    ),
    "GpuAsyncAFDConnector": (
        {"async": True},
        ["--api-server-count", 1, "--enforce-eager", "--moe-backend", "triton"],
        {"VLLM_USE_V2_MODEL_RUNNER": "0", "NVSHMEM_REMOTE_TRANSPORT": "none"},
    ),
}
"""Settings, flags and variables of the kinds that the recipes of vLLM's AFD plugin have."""


@pytest.mark.parametrize("connector", RECIPES)
def test_both_roles_start_from_one_line_of_the_afd_plugin(checkpoint, connector):
    model, (more, flags, env) = checkpoint("qwen3_moe"), RECIPES[connector]
    with Servers() as servers:
        for role, port in (("ffn", servers.spare_port), ("attention", servers.port)):
            settings = {
                "role": role, "connector": connector, "host": "127.0.0.1", "port": servers.afd_port,
                "num_attention_ranks": 1, "num_ffn_ranks": 1, "compute_gate_on_attention": True,
            }  # fmt: skip
            command = [*VLLM, "serve", model, *SMALL, "--enable-expert-parallel", *flags]
            command += ["--additional-config", json.dumps({"afd": settings | more})]
            servers.start(role, [*command, "--host", "127.0.0.1", "--port", port], **env)
        servers.wait(lambda: servers.healthy() and servers.healthy(servers.spare_port))
        servers.assert_matches_transformers(model)


@pytest.mark.parametrize(
    ("name", "change", "ranks", "says"),
    [
        (NORM, lambda x: x[:5], "-tp=1", f"{NORM} .*does not fit the model"),
        (NORM, None, "-dp=2", f"lacks 1 of the model's weights, such as {NORM}"),
        (KEYS, lambda x: x[:-8], "-tp=2", f"{KEYS} .*does not fit the model"),
        (KEYS, lambda x: x.repeat(2, 1), "-tp=1", f"{KEYS} .*does not fit the model"),
    ],
    ids=["short", "absent", "short for the last rank", "too large"],
)
def test_an_attention_weight_that_is_misshapen_or_absent_is_named(
    checkpoint, tmp_path, name, change, ranks, says
):
    folder = shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weight = weights.pop(name)
    save_file(weights | ({name: change(weight)} if change else {}), folder / "model.safetensors")
    with Servers() as servers:
        flags = ["--port", servers.port, "--afd-port", servers.afd_port, ranks, *SMALL]
        child = servers.start("afd serve", [*AFD, "serve", folder, "--ffn", 0, *flags])
        assert child.process.wait(480) == 1
        assert re.search(says, child.describe_exit()) and str(folder) in child.describe_exit()
        assert not servers.logged("Traceback")
